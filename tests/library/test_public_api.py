import os

import numpy as np
import pytest
from PIL import ExifTags, Image

import yolo_jax as yj
from tests.support.commands import create_smooth_image


def test_public_names_have_docstrings():
    assert [name for name in yj.__all__ if not getattr(yj, name).__doc__] == []


def test_shape_annotations_are_checked_in_tests():
    with pytest.raises(TypeError, match="box_iou"):
        yj.box_iou(np.zeros((2, 5)), np.zeros((2, 5)))


def test_read_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    create_smooth_image().rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(yj.read_image(tmp_path / "a.png"), create_smooth_image())


def test_open_dataset_and_evaluate(detector, scenes):
    dataset = yj.open_dataset(scenes)
    assert (dataset.class_names, sorted(dataset.split_names)) == (detector.class_names, ["train", "val"])
    sample = dataset.split("train").samples[0]
    assert os.path.isfile(sample.image)
    assert yj.read_image(sample.image).shape[1::-1] == sample.size
    report = yj.evaluate(detector, scenes, split="val")
    assert report.images == 7
    assert report.map == pytest.approx(np.mean(list(report.ap.values())))
