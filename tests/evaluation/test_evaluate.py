import dataclasses
import json
import shutil

import pytest

import yolo_jax as yj
from tests.support.factories import TINY_CONFIG_OVERRIDES, create_synthetic_splits, write_voc, write_yolo
from yolo_jax.cli.main import main
from yolo_jax.data.holdout import build_split_membership
from yolo_jax.data.samples import Split
from yolo_jax.weights.model_file import write_model_file

IMAGE_COUNT = 20


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A temporary directory whose subdirectory `data` is a VOC dataset with no val split."""
    directory = tmp_path_factory.mktemp("evaluate")
    write_voc(directory / "data", create_synthetic_splits(train=IMAGE_COUNT))
    return directory


@pytest.fixture(scope="module")
def trained(root):
    """The detector of the run in `root / "run"`."""
    config = yj.get_config("demo")
    config.update_from_flattened_dict(TINY_CONFIG_OVERRIDES | {"data": str(root / "data")})
    return yj.train(config, root / "run")


@pytest.fixture(scope="module")
def holdout_names(root):
    return get_names(yj.open_dataset(root / "data").split("val"))


def get_names(split):
    return {sample.name for sample in split.samples}


def run_evaluate(tmp_path, *flags):
    main(["evaluate", f"--json={tmp_path / 'report.json'}", *flags])
    return json.loads((tmp_path / "report.json").read_text())


def test_evaluate_scores_holdout_of_trained_and_loaded_detector(trained, root, holdout_names, tmp_path):
    yj.save(trained, tmp_path / "saved.safetensors")
    for detector in (trained, yj.prepare(trained), yj.load(root / "run"), yj.load(tmp_path / "saved.safetensors")):
        report = yj.evaluate(detector, root / "data")
        assert get_names(report.matches.split) == holdout_names


def test_evaluate_command_matches_library_for_run_in_home(trained, root, holdout_names, tmp_path, monkeypatch):
    report = yj.evaluate(trained, root / "data")
    monkeypatch.setenv("HOME", str(root))
    for model in ("~/run", "~/run/model.safetensors", f"~/run/checkpoints/{TINY_CONFIG_OVERRIDES['steps']}"):
        document = run_evaluate(tmp_path, f"--model={model}")
        assert (document["split"], document["images"]) == ("val", len(holdout_names))
        assert document["map"] == pytest.approx(report.map)


def test_evaluate_command_uses_eval_split_of_older_run(trained, root, holdout_names, tmp_path):
    """An older model file has no split membership. Its run has CRC-32 values in splits.json, or no such file."""
    run = shutil.copytree(root / "run", tmp_path / "run")
    write_model_file(dataclasses.replace(trained, split_membership=None), run / "model.safetensors")
    checksums = json.loads((run / "splits.json").read_text())
    crc32_values = {name: [checksum % 2**32 for checksum in values] for name, values in checksums.items()}
    (run / "splits.json").write_text(json.dumps(crc32_values))
    assert get_names(yj.evaluate(yj.load(run), root / "data").matches.split) == holdout_names
    (run / "splits.json").unlink()
    assert run_evaluate(tmp_path, f"--model={run}")["images"] == len(holdout_names)


def test_evaluate_train_split_excludes_holdout(trained, root, holdout_names, tmp_path):
    expected_count = IMAGE_COUNT - len(holdout_names)
    assert run_evaluate(tmp_path, f"--model={root / 'run'}", "--split=train")["images"] == expected_count
    train_names = get_names(yj.evaluate(trained, root / "data", "train").matches.split)
    assert len(train_names) == expected_count
    assert not train_names & holdout_names


def test_evaluate_default_split_is_run_eval_split_even_with_test_split(trained, root, holdout_names, tmp_path):
    data = write_voc(shutil.copytree(root / "data", tmp_path / "moved"), create_synthetic_splits(test=2))
    assert get_names(yj.evaluate(trained, data).matches.split) == holdout_names


@pytest.mark.parametrize("split_name", ["train", "val", "test"])
def test_evaluate_default_split_of_other_data_excludes_training_images(trained, holdout_names, tmp_path, split_name):
    old_images, new_images = create_synthetic_splits(train=IMAGE_COUNT, test=4)
    training_samples = [sample for sample in old_images.samples if sample.name not in holdout_names]
    write_yolo(tmp_path, [Split(split_name, new_images.class_names, [*training_samples[:2], *new_images.samples])])
    assert yj.evaluate(trained, tmp_path).images == 4


def test_evaluate_rejects_default_split_of_only_training_images(detector, root):
    membership = build_split_membership(yj.open_dataset(root / "data").split("train"), None)
    detector = dataclasses.replace(detector, split_membership=membership)
    with pytest.raises(yj.UserError, match="none is held out"):
        yj.evaluate(detector, root / "data")
    assert yj.evaluate(detector, root / "data", "train[:4]").images == 4


def test_evaluate_applies_class_map(detector, root):
    renamed_detector = dataclasses.replace(detector, class_names=("bus", "car", "cat", "dog"))
    class_map = dict(zip(detector.class_names, renamed_detector.class_names, strict=True))
    expected = yj.evaluate(detector, root / "data", "train[:4]")
    actual = yj.evaluate(renamed_detector, root / "data", "train[:4]", class_map=class_map)
    assert actual.ap == {class_map[name]: ap for name, ap in expected.ap.items()}


def test_evaluate_counts_false_positives_on_background_split(detector, model_file, tmp_path, capsys):
    data = write_yolo(tmp_path / "data", create_synthetic_splits(train=1, test=4))
    for path in data.glob("labels/test/*"):
        path.write_text("")
    output_flags = [f"--report={tmp_path / 'report'}", f"--coco={tmp_path / 'results.json'}"]
    document = run_evaluate(tmp_path, f"--model={model_file}", f"--data={data}", *output_flags)
    results = yj.detect(detector, sorted(data.glob("images/test/*")), iou_threshold=0.5)
    expected_count = sum(len(result.scores) for result in results)
    assert document["map"] is None
    assert document["false_positives"]["count"] == expected_count > 0
    assert f"{expected_count} false positives above score 0.2" in capsys.readouterr().out
    assert (tmp_path / "report/worst.jpg").exists()
