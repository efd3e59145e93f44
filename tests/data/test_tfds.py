"""Reading TFDS datasets: their features, their prepared files, and data directories in buckets."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorflow_datasets import features

import yolo_jax as yj
from tests.support.bucket_emulator import run_bucket_emulator
from tests.support.label_files import parametrize_cases
from tests.support.tfds_datasets import (
    BOX,
    PIXEL_BOX,
    convert_to_tfrecords,
    create_class_label,
    create_example,
    create_object_features,
    define_builder,
    prepare_dataset,
)
from yolo_jax.data.sources import read_classification_index, read_dataset_index

pytest.importorskip("array_record")

DOG = [("dog", PIXEL_BOX)]


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "tfds"


def read_objects(source, split="train"):
    """Returns the (class name, box) pairs of a split that has one image."""
    dataset = yj.open_dataset(source)
    (sample,) = dataset.split(split).samples
    return [(dataset.class_names[label], box) for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)]


def test_registered_builder_is_prepared_and_read(data_directory):
    dataset_features = create_object_features(is_crowd=np.bool_) | {"label": create_class_label()}
    splits = {"validation": [create_example(is_crowd=True) | {"label": "dog"}]}
    define_builder("tiny_pets", dataset_features, splits, is_registered=True)
    assert read_objects("tiny_pets", "val") == DOG
    assert read_dataset_index("tiny_pets").splits["val"][0].crowd.tolist() == [True]
    assert read_classification_index("tiny_pets").splits["val"][0].labels.tolist() == [1]
    assert (data_directory / "array_record/tiny_pets/1.0.0").is_dir()


def test_registered_builder_replaces_its_older_prepared_version(data_directory):
    prepare_dataset(data_directory, "revised_pets", splits={"train": [create_example("cat")]})
    define_builder("revised_pets", version="2.0.0", is_registered=True)
    assert read_objects("revised_pets") == DOG
    assert read_objects("revised_pets:1.*.*") == [("cat", PIXEL_BOX)]


def create_box_format_case(bbox_format, values):
    box_feature = features.BBoxFeature(bbox_format=bbox_format)
    return create_object_features(bbox=box_feature), create_example(bbox=np.array(values, float)), DOG


SCHEMAS = {
    "XYXY": create_box_format_case("XYXY", [4, 1, 12, 5]),
    "YXYX": create_box_format_case("YXYX", [1, 4, 5, 12]),
    "XYWH": create_box_format_case("XYWH", [4, 1, 8, 4]),
    "REL_XYXY": create_box_format_case("REL_XYXY", [0.2, 0.1, 0.6, 0.5]),
    "no bbox_format": create_box_format_case(None, BOX),
    "other names": (
        {"pets": features.Sequence({"region": features.BBoxFeature(), "species": create_class_label()})},
        {"pets": [{"region": BOX, "species": "dog"}]},
        DOG,
    ),
    "parallel sequences": (
        {"boxes": features.Sequence(features.BBoxFeature()), "classes": features.Sequence(create_class_label())},
        {"boxes": [BOX], "classes": ["dog"]},
        DOG,
    ),
    "one box per image": (
        {"bbox": features.BBoxFeature(), "label": create_class_label()},
        {"bbox": BOX, "label": 1},
        DOG,
    ),
    "label per image": (
        {"objects": features.Sequence({"bbox": features.BBoxFeature()}), "label": create_class_label()},
        {"objects": [{"bbox": BOX}], "label": "dog"},
        DOG,
    ),
    "second ClassLabel": (create_object_features(pose=create_class_label()), create_example(pose="cat"), DOG),
    "text label": (
        create_object_features(label=features.Text(), pose=create_class_label()),
        create_example(pose="cat"),
        DOG,
    ),
    "integer label": (create_object_features(label=np.int64), create_example(17), [("17", PIXEL_BOX)]),
    "no label": (
        {"faces": features.Sequence({"bbox": features.BBoxFeature()})},
        {"faces": [{"bbox": BOX}]},
        [("faces", PIXEL_BOX)],
    ),
}


@parametrize_cases("dataset_features, example, expected", SCHEMAS)
def test_open_dataset_reads_any_bbox_feature(data_directory, dataset_features, example, expected):
    prepare_dataset(data_directory, "pets", dataset_features, {"train": [example]})
    assert read_objects("pets") == expected


INVALID_SCHEMAS = {
    "no BBoxFeature": ({"label": create_class_label()}, {"label": "dog"}),
    r"several BBoxFeature features \(body, head\)": (
        {"head": features.BBoxFeature(), "body": features.BBoxFeature()},
        {"head": BOX, "body": BOX},
    ),
    "Set the BBoxFeature's bbox_format": create_box_format_case(None, PIXEL_BOX)[:2],
}


@pytest.mark.parametrize("pattern", INVALID_SCHEMAS)
def test_open_dataset_rejects_ambiguous_features(data_directory, pattern):
    dataset_features, example = INVALID_SCHEMAS[pattern]
    prepare_dataset(data_directory, "pets", dataset_features, {"train": [example]})
    with pytest.raises(yj.UserError, match=pattern):
        yj.open_dataset("pets")


@pytest.mark.parametrize(("name", "expected_box"), [("kitti", [4, 5, 12, 9]), ("bccd", [3, 0, 12, 5])])
def test_open_dataset_applies_builder_box_convention(data_directory, name, expected_box):
    prepare_dataset(data_directory, name)
    assert read_objects(name) == [("dog", expected_box)]


def test_prepared_coco_opens_without_tensorflow_and_keeps_its_ids(data_directory):
    class_label = features.ClassLabel(names=[f"class {index}" for index in range(80)])
    dataset_features = create_object_features(label=class_label) | {"image/id": np.int64}
    splits = {"validation": [create_example(79) | {"image/id": 139}], "test": [{"objects": [], "image/id": 1}]}
    prepare_dataset(data_directory, "coco", dataset_features, splits, "1.1.0", ["2014", "2017"], config="2017")
    dataset = read_dataset_index("coco/2017")
    (sample,) = dataset.splits["val"]
    assert (sample.coco_id, sample.coco_category_ids["class 11"], sample.coco_category_ids["class 79"]) == (139, 13, 90)
    assert dataset.split_names == ("val",)
    assert [problem.kind for problem in dataset.problems] == ["test split without labels: skipped"]
    assert "tensorflow" not in sys.modules


def test_prepared_dataset_opens_by_name_or_directory_without_its_builder(data_directory):
    options = {"config_names": ["small", "large"]}
    prepare_dataset(data_directory, "pets", splits={"train": [create_example("cat")]}, version="1.9.0", **options)
    builder = prepare_dataset(data_directory, "pets", version="1.10.0", **options)
    for source in ("pets", "pets/small", "pets/small:1.10.0", builder.data_dir, data_directory / "pets"):
        assert read_objects(source) == DOG
    prepare_dataset(data_directory, "pets", config="large", **options)
    with pytest.raises(yj.UserError, match=r"directory of one prepared TFDS dataset.*large/1\.0\.0"):
        yj.open_dataset(data_directory / "pets")


def test_open_dataset_rejects_unknown_name(data_directory):
    with pytest.raises(yj.UserError, match="my_photos is neither an existing path, nor a TFDS dataset"):
        yj.open_dataset("my_photos")
    assert not data_directory.exists()


def test_open_dataset_does_not_import_module_that_features_name(data_directory):
    path = Path(prepare_dataset(data_directory, "pets").data_dir, "features.json")
    path.write_text(path.read_text().replace("tensorflow_datasets.core.features.image_feature", "tabnanny"))
    with pytest.raises(yj.UserError, match="custom feature class from tabnanny"):
        yj.open_dataset("pets")
    assert "tabnanny" not in sys.modules


def test_slices_select_same_examples_as_tfds(data_directory):
    examples = [create_example() | {"image/filename": f"{index:02d}.png"} for index in range(20)]
    dataset_features = create_object_features() | {"image/filename": features.Text()}
    builder = prepare_dataset(data_directory, "pets", dataset_features, {"test": examples})
    dataset = read_dataset_index("pets")
    assert [sample.name for sample in dataset.split("test").samples] == [f"{index:02d}" for index in range(20)]
    for spec in ("test[:4]", "test[-3:]", "test[25%:60%]"):
        expected = [example["image/filename"].decode() for example in builder.as_data_source(spec)]
        assert [f"{sample.name}.png" for sample in dataset.split(spec).samples] == expected


def test_examples_with_same_file_name_are_all_kept(data_directory):
    example = create_example() | {"image/filename": "a.png"}
    dataset_features = create_object_features() | {"image/filename": features.Text()}
    prepare_dataset(data_directory, "pets", dataset_features, {"train": [example] * 2, "validation": [example]})
    assert len(read_dataset_index("pets").split("train+val")) == 3


CORRUPTIONS = {
    "wrong checksum": lambda data: data.replace(b"objects/label", b"objects/lapel"),
    "corrupt or truncated": lambda data: data[:-9],
    "has 0 of its 1 records": lambda data: b"",
}


@pytest.mark.parametrize("pattern", CORRUPTIONS)
def test_open_dataset_rejects_corrupt_tfrecords(data_directory, pattern):
    directory = convert_to_tfrecords(Path(prepare_dataset(data_directory, "pets").data_dir))
    assert read_objects("pets") == DOG
    (shard,) = directory.glob("*.tfrecord-*")
    shard.write_bytes(CORRUPTIONS[pattern](shard.read_bytes()))
    with pytest.raises(yj.UserError, match=pattern):
        yj.open_dataset("pets")


def test_open_dataset_reads_tfrecords_without_recorded_format(data_directory):
    info_path = convert_to_tfrecords(Path(prepare_dataset(data_directory, "pets").data_dir)) / "dataset_info.json"
    info = json.loads(info_path.read_text())
    del info["fileFormat"]
    info_path.write_text(json.dumps(info))
    assert read_objects("pets") == DOG


@pytest.fixture
def bucket(data_directory, monkeypatch):
    pytest.importorskip("google.cloud.storage")
    with run_bucket_emulator() as emulator:
        monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
        yield emulator


def upload_directory(bucket, directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        bucket.put_object(path.relative_to(directory.parent).as_posix(), path.read_bytes())
    shutil.rmtree(directory)


def test_dataset_in_bucket_is_downloaded_once_per_generation(bucket, data_directory):
    convert_to_tfrecords(Path(prepare_dataset(data_directory, "pets", config_names=["small"]).data_dir))
    upload_directory(bucket, data_directory)
    assert read_objects("pets") == read_objects("gs://bucket/tfds/pets/small/1.0.0") == DOG
    bucket.get_error_status = lambda method, name: 403 if ".tfrecord" in name else None
    assert read_objects("pets") == DOG
    bucket.files.clear()
    prepare_dataset(data_directory, "pets", splits={"train": [create_example("cat")]}, config_names=["small"])
    upload_directory(bucket, data_directory)
    assert read_objects("pets") == [("cat", PIXEL_BOX)]


def test_dataset_is_prepared_into_bucket(bucket, tmp_path, caplog):
    builder_class = define_builder("bucket_pets", is_registered=True)
    bucket.get_error_status = lambda method, name: 403 if method == "POST" else None
    assert read_objects("bucket_pets") == DOG
    assert "was not uploaded" in caplog.text
    bucket.get_error_status = lambda method, name: None
    assert read_objects("bucket_pets") == DOG
    assert max(bucket.files, key=bucket.files.get) == "tfds/array_record/bucket_pets/1.0.0/dataset_info.json"
    # Another machine, which cannot prepare it.
    shutil.rmtree(tmp_path / "cache")
    builder_class._split_generators = None
    assert read_objects("bucket_pets") == DOG
