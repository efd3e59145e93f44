"""Training reaches a useful held-out mAP, and two deliberate bugs show that this check can fail."""

import numpy as np
import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.factories import format_voc_xml, write_file
from yolo_jax.data.batches import ResizedImageDataset
from yolo_jax.training.config import apply_overrides, defaults

pytestmark = pytest.mark.usefixtures("one_device")
MIN_TRAINED_MAP = 0.6
MAX_BROKEN_MAP = 0.2
OVERRIDES = {
    "input_size": 32, "network.trunk": "demo", "network.trunk_width": 0.25, "network.head": "dense_tiny",
    "network.head_width": 0.05, "grid.size": 2, "grid.boxes": 1, "augment.enabled": False, "batch_size": 16,
    "steps": 150, "log_every": 150, "optimizer.schedule": "cosine", "optimizer.warmup_steps": 10, "eval_split": "",
    "report": False,
}  # fmt: skip
LEARNING_RATES = {"sgd": 4e-3, "adamw": 2e-3, "muon": 4e-3}


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """A dataset with one red or blue square per image, at a random position."""
    root, generator = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for index in range(200):
        pixels = generator.integers(0, 90, (32, 32, 3), np.uint8)
        x, y = generator.integers(0, 21, 2)
        class_name, channel = [("red", 0), ("blue", 2)][index % 2]
        pixels[y : y + 12, x : x + 12, channel] = 255
        path = root / ("train" if index < 160 else "val") / f"{index}.png"
        write_file(path.with_suffix(".xml"), format_voc_xml([(class_name, (x, y, x + 12, y + 12))], (32, 32)))
        Image.fromarray(pixels).save(path)
    return root


def train_and_evaluate(data, workdir, optimizer_name, loss_fn=None):
    overrides = {"optimizer.name": optimizer_name, "optimizer.learning_rate": LEARNING_RATES[optimizer_name]}
    config = apply_overrides(defaults(), OVERRIDES | overrides | {"data": str(data)})
    return yj.evaluate(yj.train(config, workdir, loss_fn=loss_fn), data, split="val").map


@pytest.mark.parametrize("optimizer_name", LEARNING_RATES)
def test_optimizer_learns(squares, tmp_path, optimizer_name):
    assert train_and_evaluate(squares, tmp_path, optimizer_name) > MIN_TRAINED_MAP


def test_misaligned_labels_do_not_learn(squares, tmp_path, monkeypatch):
    get_example = ResizedImageDataset.__getitem__

    def get_misaligned_example(dataset, index):
        return get_example(dataset, index - 1)[0], get_example(dataset, index)[1]

    monkeypatch.setattr(ResizedImageDataset, "__getitem__", get_misaligned_example)
    assert train_and_evaluate(squares, tmp_path, "adamw") < MAX_BROKEN_MAP


def test_negated_loss_does_not_learn(squares, tmp_path):
    def compute_negated_loss(output, objects, grid):
        return {"loss": -yj.yolo_loss(output, objects, grid).total}

    assert train_and_evaluate(squares, tmp_path, "adamw", compute_negated_loss) < MAX_BROKEN_MAP
