import dataclasses
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO

import yolo_jax as yj
from tests.support import factories
from tests.support.commands import create_smooth_image, limit_file_size, read_json, run_command, write_smooth_image
from tests.support.tiny_runs import read_files, train_tiny_run
from tests.support.videos import write_video
from yolo_jax.cli.flags import LABEL_FORMATS
from yolo_jax.data.formats.registry import READER_CLASSES
from yolo_jax.data.formats.writers import LABEL_WRITERS
from yolo_jax.inference.result import Result
from yolo_jax.ops.boxes import box_area
from yolo_jax.reports.prelabels import open_prelabel_writer

CLASS_NAMES = ("cat", "chien <é> & co")
BOX = [10, 20, 50, 40]
all_formats = pytest.mark.parametrize("label_format", LABEL_FORMATS)


def write_prelabels(label_format, paths, directory="labeled", box=BOX, class_names=CLASS_NAMES):
    """Pre-labels each image with `box`, and with a box that has no area."""
    paths = list(map(Path, paths))
    boxes, labels = np.array([box, [0, 5, 0, 9]], float), np.array([1, 0])
    fields = {"boxes": boxes, "scores": np.array([0.9, 0.5]), "labels": labels, "names": np.array(class_names)[labels]}
    with open_prelabel_writer(Path(directory), label_format, class_names, paths) as write_result:
        for path in paths:
            write_result(Result(path, (90, 60), **fields))


def read_boxes(directory="labeled"):
    split = yj.open_dataset(directory).split("all")
    assert {split.class_names[label] for sample in split.samples for label in sample.labels} == {CLASS_NAMES[1]}
    return {str(sample.image.name).removeprefix("images/"): sample.boxes.round(2).tolist() for sample in split.samples}


def test_every_readable_format_has_writer_and_flag_value():
    assert set(LABEL_FORMATS) == set(LABEL_WRITERS) == {reader_class.KEY for reader_class in READER_CLASSES}


@all_formats
def test_train_prelabel_read_back_and_train_again(label_format, one_device):
    getattr(factories, f"write_{label_format}")(Path("data"), factories.create_synthetic_splits(train=4))
    detector = train_tiny_run("data", "first", steps=1)
    assert detector.label_format == label_format
    paths = [write_smooth_image(f"new/{name}", seed=seed) for seed, name in enumerate(["a.jpg", "b/a.png", "c.jpg"])]
    run_command("predict", "--model=first", "new", "--labels=labeled", "--score-threshold=0", "--across-classes")

    dataset = yj.open_dataset("labeled")
    assert dataset.index.label_format == label_format
    samples = sorted(dataset.split("train").samples, key=lambda sample: sample.image.name)
    assert sum(len(sample.labels) for sample in samples) > 0
    for sample, expected in zip(samples, yj.detect(detector, paths, 0, across_classes=True), strict=True):
        has_area = box_area(expected.boxes.round(2)) > 0
        assert sample.image.read() == expected.path.read_bytes()
        assert [dataset.class_names[label] for label in sample.labels] == expected.names[has_area].tolist()
        np.testing.assert_allclose(sample.boxes, expected.boxes[has_area], atol=1.5 if label_format == "voc" else 0.01)

    retrained = train_tiny_run("data+labeled", "second", steps=1)
    assert len(retrained.split_membership.train) == 4 + 3
    assert (retrained.class_names, retrained.label_format) == (detector.class_names, label_format)


@all_formats
@pytest.mark.parametrize("directory", ["labeled", "new"])
def test_prelabels_keep_existing_labels_and_add_new_images(label_format, directory):
    write_prelabels(label_format, [write_smooth_image("new/a.jpg")], directory)
    original_files = read_files(Path(directory))
    new_box = [1, 2, 30, 40]
    paths = ["new/a.jpg", write_smooth_image("new/day2/b.jpg", seed=1)]
    for _ in range(2):
        write_prelabels(label_format, paths, directory, new_box)
    assert original_files.items() < read_files(Path(directory)).items()
    assert read_boxes(directory) == {"a.jpg": [BOX], "day2/b.jpg": [new_box]}


@all_formats
def test_prelabels_rename_conflicting_images_and_skip_copies(label_format):
    write_prelabels(label_format, [write_smooth_image("first/a.jpg")])
    names = ["a.jpg", "a.png", "classes.jpg", ".hidden.jpg"]
    paths = [write_smooth_image(f"second/{name}", seed=seed) for seed, name in enumerate(names, 1)]
    create_smooth_image(seed=9).save("second/scan.dat", "JPEG")
    write_prelabels(label_format, [*paths, "second/scan.dat", shutil.copy("first/a.jpg", "second/copy.jpg")])
    expected_names = ["a.jpg", "a_2.jpg", "a_3.png", "classes_2.jpg", "hidden.jpg", "scan.dat.png"]
    assert read_boxes() == {name: [BOX] for name in expected_names}


@all_formats
def test_prelabels_resume_after_full_disk(label_format):
    paths = [write_smooth_image("new/a.jpg"), write_smooth_image("new/b.bmp", seed=1)]
    with limit_file_size(paths[1].stat().st_size - 1), pytest.raises(OSError, match="too large"):
        write_prelabels(label_format, paths)
    write_prelabels(label_format, paths)
    assert read_boxes() == {"a.jpg": [BOX], "b.bmp": [BOX]}


def test_prelabels_are_marked_as_model_labelled():
    for label_format in LABEL_FORMATS:
        write_prelabels(label_format, [write_smooth_image("a.jpg")], label_format)
    voc = ElementTree.parse("voc/a.xml")
    assert "model-labelled" in voc.findtext("source/annotation")
    assert [int(corner.text) for corner in voc.find("object/bndbox")] == [11, 21, 50, 40]
    assert ElementTree.parse("cvat/annotations.xml").find("image/box").get("source") == "auto"
    assert "model-labelled" in read_json("labelme/a.json")["shapes"][0]["description"]
    coco = COCO("coco/annotations/instances_default.json")
    assert "model-labelled" in coco.dataset["info"]["description"]
    assert [(record["bbox"], record["score"]) for record in coco.imgToAnns[1]] == [([10, 20, 40, 20], 0.9)]


@pytest.mark.parametrize(
    ("label_format", "name", "content", "message"),
    [
        ("coco", "a.xml", "<annotation></annotation>", "Pass --label-format=voc"),
        ("voc", "other.xml", "<annotation></annotation>", "without their image"),
        ("voc", "ImageSets/Main/train.txt", "", "its own splits"),
        ("yolo", "data.yaml", "names: [cat]", "its own splits or classes"),
        ("yolo", "classes.txt", "dog\ncat\n", "class ids would be wrong"),
        ("labelme", "a.png", "", "same name"),
        ("cvat", "b\x01.jpg", "", "XML cannot store"),
    ],
)
def test_prelabels_reject_incompatible_directory_before_writing(label_format, name, content, message):
    write_smooth_image("labeled/a.jpg")
    factories.write_file(Path("labeled", name), content)
    original_files = read_files(Path("labeled"))
    with pytest.raises(yj.UserError, match=message):
        write_prelabels(label_format, sorted(Path("labeled").glob("*.*g")))
    assert read_files(Path("labeled")) == original_files


def test_yolo_prelabels_keep_classes_that_labeling_tool_appended():
    factories.write_file(Path("labeled/classes.txt"), "\n".join([*CLASS_NAMES, "bird"]))
    write_prelabels("yolo", [write_smooth_image("new/a.jpg"), write_smooth_image("new/b/c.jpg", seed=1)])
    assert Path("labeled/b/classes.txt").read_text().splitlines() == [*CLASS_NAMES, "bird"]


def test_predict_prelabels_video_frames_and_excludes_its_output(model_file, capsys):
    write_video("a.mp4")
    for _ in range(2):
        run_command("predict", f"--model={model_file}", ".", "--every=5", "--labels=labeled")
    assert "0 images in VOC XML; kept the existing labels of 3 images" in capsys.readouterr().out
    samples = yj.open_dataset("labeled").split("train").samples
    assert [sample.name for sample in samples] == ["a_000000", "a_000005", "a_000010"]


def test_predict_uses_stored_class_agnostic_nms_unless_overridden(detector):
    yj.save(dataclasses.replace(detector, across_classes=True), "model.safetensors")
    has_stacked_boxes = []
    for flags in ([], ["--no-across-classes"]):
        run_command("predict", "--model=model.safetensors", write_smooth_image("a.png"), "--json=a.json", *flags)
        boxes = [tuple(detection["box"]) for detection in read_json("a.json")[0]["detections"]]
        has_stacked_boxes.append(len(set(boxes)) < len(boxes))
    assert has_stacked_boxes == [False, True]
