import dataclasses

import numpy as np
import pytest
from PIL import ExifTags, Image

import yolo_jax as yj
from tests.support.factories import create_detection_table, create_split, format_voc_xml, write_file
from tests.support.training_setup import resolve_without_weights
from yolo_jax.data.audit import compute_fingerprint, merge_duplicate_labels
from yolo_jax.data.files import File
from yolo_jax.data.images import decode_image
from yolo_jax.evaluation.report import evaluate_detections

STORED_SIZE, STORED_BOX = (80, 48), (8, 16, 32, 24)


def write_oriented_image(path, orientation):
    """Writes a black image of STORED_SIZE with a white STORED_BOX, and returns that box after EXIF correction."""
    pixels, exif = np.zeros((48, 80, 3), np.uint8), Image.Exif()
    pixels[16:24, 8:32] = 255
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif, quality=98)
    image = decode_image(File.from_path(path))
    assert image.size == image.pixels.size
    return list(image.pixels.convert("L").point(lambda value: value > 128).getbbox())


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("tool_applies_exif", [False, True])
def test_audit_converts_boxes_to_exif_corrected_frame(tmp_path, suffix, orientation, tool_applies_exif):
    expected_box = write_oriented_image(tmp_path / f"a{suffix}", orientation)
    box, size = (expected_box, (48, 80)) if tool_applies_exif else (STORED_BOX, STORED_SIZE)
    write_file(tmp_path / "a.xml", format_voc_xml([("box", box)], size))
    (sample,) = yj.open_dataset(tmp_path).split("train").samples
    assert (sample.size, sample.boxes.tolist()) == ((48, 80), [expected_box])


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("tool_applies_exif", [False, True])
def test_audit_infers_exif_handling_from_other_split(tmp_path, orientation, tool_applies_exif):
    train_box = write_oriented_image(tmp_path / "train/a.jpg", orientation)
    val_box = write_oriented_image(tmp_path / "val/b.jpg", 6)
    for name, box, size in (("train/a.xml", train_box, STORED_SIZE), ("val/b.xml", val_box, (48, 80))):
        if not tool_applies_exif:
            box, size = STORED_BOX, STORED_SIZE
        write_file(tmp_path / name, format_voc_xml([("box", box)], size))
    (sample,) = yj.open_dataset(tmp_path).split("train").samples
    assert sample.boxes.tolist() == [train_box]


def test_audit_rejects_image_rotated_after_labeling(tmp_path):
    write_oriented_image(tmp_path / "a.jpg", 1)
    write_file(tmp_path / "a.xml", format_voc_xml([("box", (8, 60, 32, 78))], (48, 80)))
    with pytest.raises(yj.UserError, match="was rotated by 90 degrees"):
        yj.open_dataset(tmp_path).split("train")


@pytest.fixture
def duplicate_labels(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.bmp")
    cat, other_cat, dog = ("cat", (0, 0, 10, 10)), ("cat", (0, 0, 10, 11)), ("dog", (0, 0, 10, 10))
    write_file(tmp_path / "a.xml", format_voc_xml([cat, cat, dog, other_cat, cat, dog], (40, 40)))
    return tmp_path


def test_audit_merges_and_counts_exact_duplicate_labels(duplicate_labels, caplog):
    (sample,) = yj.open_dataset(duplicate_labels).split("train").samples
    assert (sample.labels.tolist(), sample.boxes[:, 3].tolist()) == ([0, 1, 0], [10, 10, 11])
    assert "3 x duplicate label" in caplog.text


def test_duplicate_labels_do_not_lower_map(duplicate_labels):
    split = yj.open_dataset(duplicate_labels).split("train")
    rows = [(0, 0, 0.9, (0, 0, 10, 10)), (0, 0, 0.9, (0, 0, 10, 11)), (0, 1, 0.9, (0, 0, 10, 10))]
    assert evaluate_detections(create_detection_table(*rows), split).map == 1


def test_duplicate_labels_do_not_change_automatic_grid_size(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.bmp")
    write_file(tmp_path / "a.xml", format_voc_xml([("cat", (0, 0, 20, 20))] * 2, (40, 40)))
    split = yj.open_dataset(tmp_path).split("train")
    assert resolve_without_weights(yj.get_config("finetune"), split).grid.size == 16


def test_merge_duplicate_labels_keeps_equal_boxes_with_different_shapes():
    split = create_split([((0, 0, 10, 10), 0)] * 3)
    split = dataclasses.replace(split, samples=[dataclasses.replace(split.samples[0], shape_hashes=[7, 7, 8])])
    merged, problems = merge_duplicate_labels(split)
    assert (merged.objects, merged.samples[0].shape_hashes, len(problems)) == (2, [7, 8], 1)


def test_fingerprint_matches_released_runs(duplicate_labels):
    """The value is from release 2b3b4bc, which kept duplicate labels and identified images by CRC-32."""
    assert compute_fingerprint([yj.open_dataset(duplicate_labels).split("train")]) == "096a4a07c7050f9e"
