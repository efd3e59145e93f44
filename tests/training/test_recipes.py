"""Every packaged config trains for two steps, and reads every option that it does not report as unused."""

import sys
import traceback

import huggingface_hub
import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, write_file
from tests.support.training_setup import create_small_teacher
from yolo_jax.models.network import get_submodule_variables
from yolo_jax.training import train as train_module
from yolo_jax.training.config import list_recipes, load_config
from yolo_jax.training.config.loading import get_options
from yolo_jax.training.config.validate import find_unused_options
from yolo_jax.training.run.metrics import read_log
from yolo_jax.training.tasks import distillation

pytestmark = pytest.mark.usefixtures("one_device")
SHORT_RUN = {"batch_size": 4, "steps": 2, "train_split": "train", "eval_split": "", "keep": "last", "report": False}
NARROW_DETECTOR = {"input_size": 64, "network.trunk_width": 0.01, "network.head_width": 0.01}
NARROW_TRUNK = {"input_size": 64, "network.trunk_width": 0.01, "network.trunk": "demo"}
SMALL_TEACHER = {"distil.teacher_size": 32}
RECIPE_OVERRIDES = {
    "demo": NARROW_DETECTOR,
    "voc": NARROW_DETECTOR | SMALL_TEACHER | {"grid.size": 1, "stages.imitate.share": 0, "stages.crops.share": 0},
    "voc_paper": NARROW_DETECTOR | {"start": "random"},
    "voc_fast": NARROW_DETECTOR | SMALL_TEACHER | {"stages.imitate.share": 0},
    "voc_vgg16": NARROW_DETECTOR | {"start": "random"},
    "voc_accurate": {"input_size": 28, "grid.size": 2, "cached_views": 2, "network.head_width": 0.05},
    "voc_realtime": SMALL_TEACHER | {"input_size": 28, "canvas_size": 40, "grid.size": 4, "freeze": 3}
    | {"network.head_width": 0.05},
    "finetune": {"input_size": 28, "cached_views": 1, "eval_split": "val", "keep": "best"},
    "distil": NARROW_TRUNK | {"distil.teacher_size": 28},
    "classify": NARROW_TRUNK | {"eval_split": "val", "keep": "best"},
}  # fmt: skip
# These two compile slowest. Their own trunks also run in voc_paper and finetune, and here under the stress marker.
SMALL_TRUNK_OVERRIDES = {
    "voc": {"network.trunk": "demo", "input_size": 32},
    "voc_accurate": {"network.trunk": "demo", "input_size": 32, "start": "random", "network.trunk_width": 0.01},
}
FULL_TRUNK_RECIPES = [*SMALL_TRUNK_OVERRIDES, "voc_realtime", "voc_vgg16", "finetune", "distil"]
RECIPE_CASES = [
    *(pytest.param(recipe, SMALL_TRUNK_OVERRIDES.get(recipe, {}), id=recipe) for recipe in list_recipes()),
    *(pytest.param(name, {}, id=f"{name}_full_trunk", marks=pytest.mark.stress) for name in FULL_TRUNK_RECIPES),
]
NON_CONSUMING_MODULES = (".config.loading", ".config.validate", ".run_summary")


@pytest.fixture(scope="module")
def class_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for index, sample in enumerate(create_synthetic_splits(train=12)[0].samples):
        write_file(root / ("train", "boat")[index % 2] / f"{index}.png", sample.image.read())
    return root


@pytest.fixture
def list_unread_options(monkeypatch):
    """Returns a function that lists the options of the last run that are enabled and reported as used, but unread."""
    read_keys, resolved_runs = set(), []
    get_item, resolve_config = ConfigDict.__getitem__, train_module.resolve_config

    def record_read(section, key):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(frame for frame in frames if not frame.f_globals["__name__"].startswith("ml_collections"))
        copies_all_options = "to_dict" in caller.f_code.co_names
        if not copies_all_options and not caller.f_globals["__name__"].endswith(NON_CONSUMING_MODULES):
            read_keys.add((tuple(section.keys()), key))
        return get_item(section, key)

    def record_resolve(requested_config, split, initializer, *args):
        # A FrozenConfigDict's attributes are read without __getitem__.
        config = ConfigDict(resolve_config(requested_config, split, initializer, *args).to_dict())
        resolved_runs.append((config, initializer))
        return config

    def list_options():
        keys_read_by_run = set(read_keys)
        config, initializer = resolved_runs[-1]
        exempt_names = {*find_unused_options(config, initializer), *initializer.get_inherited_options(config)}
        exempt_names |= {"recipe", "epochs"}
        if config.start == "hub":  # Validation requires the width that the Hub's trunk has.
            exempt_names.add("network.trunk_width")
        unread_names = []
        for name, value in get_options(config).items():
            section_name, _, key = name.rpartition(".")
            section = config[section_name] if section_name else config
            if value and name not in exempt_names and (tuple(section.keys()), key) not in keys_read_by_run:
                unread_names.append(name)
        return unread_names

    monkeypatch.setattr(ConfigDict, "__getitem__", record_read)
    monkeypatch.setattr(train_module, "resolve_config", record_resolve)
    return list_options


@pytest.mark.parametrize(("recipe", "trunk_overrides"), RECIPE_CASES)
def test_recipe_trains(
    recipe, trunk_overrides, scenes, class_directories, tmp_path, request, monkeypatch, list_unread_options
):
    if request.node.get_closest_marker("stress"):
        jax.clear_caches()  # The other cases traced shallow trunks of the same names.
    else:
        request.getfixturevalue("shallow_trunks")
    if recipe in ("voc_accurate", "voc_realtime", "finetune", "distil"):
        request.getfixturevalue("dinov2_file")
    if recipe != "distil":  # One recipe with the real teacher is enough.

        def load_small_teacher(options):
            assert (options.teacher, options.teacher_file) == ("dinov2_small", "")
            return create_small_teacher()

        monkeypatch.setattr(distillation, "load_teacher", load_small_teacher)
    data = class_directories if recipe in ("classify", "distil") else scenes
    overrides = SHORT_RUN | RECIPE_OVERRIDES[recipe] | trunk_overrides | {"data": str(data)}
    if recipe not in ("demo", "voc_accurate"):  # It would be compiled again for each recipe.
        overrides["augment.enabled"] = False
    model = yj.train(load_config(recipe, overrides), tmp_path)
    assert list_unread_options() == []
    last_row = read_log(tmp_path / "log.jsonl")[-1]
    assert (last_row["step"], last_row["skipped"], last_row["loss"] > 0) == (2, 0, True)
    assert ("val_loss" in last_row) == (recipe == "finetune")

    if recipe == "classify":  # Its trunk loads into a detector.
        overrides = {"data": str(scenes), "start": str(tmp_path), "freeze": "all", "network.head": "dense_tiny"}
        overrides["augment.enabled"] = False
        config = load_config("voc_paper", SHORT_RUN | NARROW_DETECTOR | overrides)
        trunk_variables = get_submodule_variables(yj.train(config, tmp_path / "detector").variables, "trunk")
        jax.tree.map(np.testing.assert_array_equal, trunk_variables, model.variables)


def test_unreachable_hub_error_names_alternatives(scenes, tmp_path, monkeypatch):
    def fail_to_download(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_to_download)
    with pytest.raises(yj.UserError, match=r"(?s)--config.start=FILE.*--config.start=random"):
        yj.train(load_config("voc", SHORT_RUN | NARROW_DETECTOR | {"data": str(scenes)}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
