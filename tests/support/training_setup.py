"""Builds configs, tasks and teachers for the training tests, without a run directory."""

import yolo_jax as yj
from tests.support.factories import TINY_CONFIG_OVERRIDES, create_split, create_tiny_detector
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.models.network import get_submodule_variables
from yolo_jax.training.config import apply_overrides, defaults, resolve
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.initialization import Initializer, load_initial_model
from yolo_jax.training.train import build_task
from yolo_jax.training.training_data import TrainingData

# configs/voc.py with a small trunk, a small teacher and two steps in each of its three stages.
SMALL_VOC_OVERRIDES = {
    "input_size": 96, "grid.size": 3, "network.trunk": "demo", "network.trunk_width": 0.1, "network.head_width": 0.025,
    "distil.teacher": "demo", "distil.teacher_size": 64, "batch_size": 4, "steps": 6, "stages.imitate.steps": 2,
    "stages.crops.steps": 2, "augment.mosaic": 0.3, "augment.blend": 0.3, "optimizer.average": 0.5, "log_every": 3,
    "train_split": "train", "eval_split": "", "report": False, "checkpoint_every_seconds": 0, "precision": "float32",
}  # fmt: skip


def create_uniform_split(image_count=64, object_size=50):
    """Returns a split of 100 x 100 images without pixels, each with one square object."""
    return create_split(*[[((0, 0, object_size, object_size), 0)]] * image_count)


def create_tiny_config(**overrides):
    return apply_overrides(defaults(), TINY_CONFIG_OVERRIDES | overrides)


def extract_trunk(detector):
    variables = get_submodule_variables(detector.variables, "trunk")
    return PretrainedTrunk(variables, detector.network.trunk, detector.preprocessing)


def create_small_teacher():
    return extract_trunk(create_tiny_detector(width=1.0))


def create_initializer(config):
    return Initializer(config, load_initial_model(config))


def resolve_config(config, split=None, previous_config=None):
    return resolve.resolve_config(config, split or create_uniform_split(), create_initializer(config), previous_config)


def create_task(config, split, initial_model=None):
    initializer = Initializer(config, initial_model)
    return build_task(
        resolve.resolve_config(config, split, initializer), TrainingData([split]), initializer, CustomComponents()
    )


def create_start_template(config):
    """Returns the model that a packaged config starts from, without its weights, so that nothing is downloaded."""
    if config.start == "hub":
        return PretrainedTrunk({}, yj.Trunk(config.network.trunk), yj.Preprocessing())
    if config.start == "shipped":
        trunk_kind = "dinov2_small_fine" if config.network.trunk == "dinov2_small_fine" else "dinov2_small"
        network = yj.Network(yj.Trunk(trunk_kind, False), yj.Head("conv", grid=yj.Grid(classes=1)))
        return yj.Detector({}, network, 448, ["initial"])
    return None


def resolve_without_weights(config, split=None):
    return resolve.resolve_config(
        config, split or create_uniform_split(), Initializer(config, create_start_template(config))
    )
