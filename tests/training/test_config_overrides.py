"""The options that a user sets are recorded, and each is either applied or rejected."""

import contextlib
import copy

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.training_setup import create_start_template, create_uniform_split, resolve_without_weights
from yolo_jax.training.config import apply_overrides, get_overrides, list_recipes, load_config
from yolo_jax.training.config.loading import get_options
from yolo_jax.training.config.migrate import get_network_options
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.config.schema import OPTIONS
from yolo_jax.training.config.validate import find_unused_options
from yolo_jax.training.initialization import Initializer
from yolo_jax.weights.model_file import describe_model

OTHER_VALUES = {
    "task": "classify", "keep": "best", "precision": "bfloat16", "optimizer.name": "adamw",
    "network.trunk": "resnet18", "network.head": "dense_small", "grid.encoding": "sides", "grid.activation": "logistic",
    "start": "random", "distil.teacher": "resnet18", "input_size": 896, "optimizer.schedule": "linear",
    "augment.zoom": 1.125, "augment.saturation": 1.125, "augment.exposure": 1.125,
}  # fmt: skip


def choose_other_value(name, resolved_value):
    option_type = OPTIONS[name].type
    if name in OTHER_VALUES or option_type is str:
        return OTHER_VALUES.get(name, "other")
    if option_type is bool:
        return not resolved_value
    if option_type is int:
        return 1 if resolved_value == "all" else resolved_value + 1
    return 0.125


@pytest.mark.parametrize("recipe", list_recipes())
def test_every_override_is_applied_or_rejected(recipe):
    base_config, split = load_config(recipe), create_uniform_split(image_count=8)
    applied_count = 0
    for name, value in get_options(resolve_without_weights(base_config, split)).items():
        expected = choose_other_value(name, value)
        with contextlib.suppress(yj.UserError):
            requested_config = apply_overrides(base_config, {name: expected})
            initializer = Initializer(requested_config, create_start_template(requested_config))
            config = resolve_config(requested_config, split, initializer)
            options = get_options(config)
            assert options[name] == expected, name
            assert name not in find_unused_options(config, initializer), name
            applied_count += 1
            if config.task == "detect" and name.startswith("network."):
                description = describe_model(initializer.create_detector_template(config, ("a",)))
                assert get_network_options(description).items() <= options.items(), name
    assert applied_count > 25


def test_get_overrides_records_flags_and_assignments():
    config = load_config("demo", {"seed": "3"})
    config.batch_size = config.batch_size
    config.optimizer.update(momentum=0.5)
    config.grid = {"size": 5}
    expected = {"seed": 0, "batch_size": 32, "optimizer.momentum": 0.9, "grid.size": 7}
    assert get_overrides(config) == expected
    assert get_overrides(copy.deepcopy(config)) == expected
    assert get_overrides(apply_overrides(config, {"seed": 4})) == expected


@pytest.mark.parametrize("filename", ["finetune.py", "mine.py"])
def test_edited_copy_of_recipe_resolves_like_original(tmp_path, filename):
    """On a CPU the trunk is frozen, so the recipe's optimizer.trunk_rate is unused, which is not the user's mistake."""
    path = write_file(tmp_path / filename, list_recipes()["finetune"].read_text() + "# Edited.\n")
    expected = resolve_without_weights(load_config("finetune")).to_dict()
    assert resolve_without_weights(yj.get_config(path)).to_dict() == expected | {"recipe": str(path)}


def test_config_file_that_extends_recipe_keeps_its_overrides(tmp_path):
    source = "import yolo_jax as yj\ndef get_config():\n c = yj.get_config('demo')\n c.epochs = 3\n return c"
    assert resolve_without_weights(yj.get_config(write_file(tmp_path / "mine.py", source))).steps == 3 * 64 // 32


def test_override_equal_to_recipe_value_is_validated():
    with pytest.raises(yj.UserError, match=r"trunk is paper.*--config\.start=hub"):
        resolve_without_weights(load_config("voc_paper", {"start": "shipped", "network.trunk": "paper"}))


def test_unused_override_is_rejected_unless_it_equals_recipe_value():
    assert resolve_without_weights(load_config("finetune", {"optimizer.trunk_rate": "0.005"})).freeze == "all"
    with pytest.raises(yj.UserError, match="trunk_rate would have no effect: the trunk is frozen"):
        resolve_without_weights(load_config("finetune", {"optimizer.trunk_rate": "0.5"}))


@pytest.mark.parametrize("epochs", [3, 135.0])  # The second is the recipe's own value.
def test_epochs_override_replaces_recipe_steps(epochs):
    assert load_config("demo", {"epochs": epochs}).steps == 0
    config = yj.get_config("demo")
    config.epochs = epochs
    assert resolve_without_weights(config).steps == epochs * 64 // 32


def test_start_model_layers_replace_recipe_but_not_overrides():
    assert resolve_without_weights(load_config("voc_paper", {"start": "shipped"})).network.trunk == "dinov2_small"
    with pytest.raises(yj.UserError, match=r"trunk is resnet18.*--config\.start=hub"):
        resolve_without_weights(load_config("finetune", {"network.trunk": "resnet18"}))
