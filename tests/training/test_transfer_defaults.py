"""The options of `finetune` that depend on the initial model's classes."""

import dataclasses

import pytest

import yolo_jax as yj
from tests.support.factories import create_split
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.training.config import load_config
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.initialization import Initializer

LOGISTIC_HEAD = yj.Head("conv", grid=yj.Grid(32, 1, 2, "sides", "logistic"))
DETECTOR = yj.Detector({}, yj.Network(yj.Trunk("dinov2_small_fine", False), LOGISTIC_HEAD), 448, ("nut", "bolt"))
PAPER_DETECTOR = yj.Detector({}, yj.Network(head=yj.Head("dense_tied", grid=yj.Grid(classes=2))), 448, ("nut", "bolt"))


def resolve_finetune(detector=DETECTOR, class_names=("nut",), image_count=50, **overrides):
    """Only the first class has objects. Image `i` has the checksum `i`."""
    split = create_split(*[[((0, 0, 50, 50), 0)]] * image_count, names=class_names)
    samples = [dataclasses.replace(sample, checksum=index) for index, sample in enumerate(split.samples)]
    config = load_config("finetune", overrides)
    return resolve_config(config, dataclasses.replace(split, samples=samples), Initializer(config, detector))


@pytest.mark.parametrize(("image_count", "expected"), [(8, 0.013), (600, 0.5), (1800, 0.75)])
def test_interpolation_grows_with_image_count(image_count, expected):
    assert resolve_finetune(image_count=image_count).interpolation == expected


@pytest.mark.parametrize(
    ("class_names", "overrides", "expected"),
    [
        (("nut", "washer"), {}, 0.077),
        (("washer", "nut"), {}, 1.0),
        (("nut",), {"new_head": True}, 1.0),
        (("nut",), {"grid.boxes": 2}, 1.0),
        (("nut",), {"tile_size": 80}, 1.0),
    ],
)
def test_interpolation_needs_trained_outputs_for_every_class_with_objects(class_names, overrides, expected):
    assert resolve_finetune(class_names=class_names, **overrides).interpolation == expected


@pytest.mark.parametrize(("initial_images", "expected"), [(range(20), 1.0), (range(40, 100), 0.5)])
def test_interpolation_counts_only_initial_images_that_are_not_repeated(initial_images, expected):
    detector = dataclasses.replace(DETECTOR, split_membership=SplitMembership(frozenset(initial_images)))
    assert resolve_finetune(detector).interpolation == expected


def test_interpolated_run_is_short():
    configs = [resolve_finetune(class_names=(name,), precision="float32") for name in ("nut", "washer")]
    assert [(config.steps, config.cached_views) for config in configs] == [(100, 3), (300, 12)]


def test_interpolation_rejects_random_start():
    with pytest.raises(yj.UserError, match="needs the head of a trained detector"):
        resolve_finetune(None, start="random", interpolation=0.5)


@pytest.mark.parametrize(("class_name", "expected_size"), [("nut", 448), ("washer", 224)])
def test_input_size_is_not_reduced_for_shared_class(class_name, expected_size):
    assert resolve_finetune(class_names=(class_name,)).input_size == expected_size


@pytest.mark.parametrize(
    ("class_name", "expected"), [("nut", (2, "root", "squared")), ("washer", (1, "sides", "cross_entropy"))]
)
def test_output_layout_is_inherited_for_shared_class(class_name, expected):
    config = resolve_finetune(PAPER_DETECTOR, (class_name,))
    assert (config.grid.boxes, config.grid.encoding, config.loss.score_error) == expected
