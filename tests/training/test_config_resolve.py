"""The values that `resolve_config` gives to "auto" options, and the combinations that it rejects."""

import json

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_split
from tests.support.training_setup import create_uniform_split, extract_trunk, resolve_config, resolve_without_weights
from yolo_jax.training.config import DERIVED_KEY, defaults, list_recipes, load_config, migrate_config
from yolo_jax.training.config.resolve import list_auto_options

LARGE_SPLIT = create_uniform_split(image_count=5000)


def resolve_voc(**overrides):
    return resolve_config(load_config("voc", overrides), LARGE_SPLIT)


@pytest.mark.parametrize("recipe", list_recipes())
def test_resolve_leaves_no_auto_and_is_immutable(recipe):
    config = resolve_without_weights(load_config(recipe))
    assert list_auto_options(config) == []
    with pytest.raises(AttributeError):
        config.steps = 1


@pytest.mark.parametrize(("object_size", "grid_size"), [(50, 16), (6.5, 32), (3, 40)])
def test_finetune_grid_fits_object_size(object_size, grid_size):
    config = resolve_without_weights(load_config("finetune"), create_uniform_split(100, object_size))
    assert (config.grid.size, config.input_size, config.freeze) == (grid_size, 14 * grid_size, "all")


def test_finetune_grid_fits_rare_small_class():
    split = create_split(*[[((0, 0, 50, 50), 0)]] * 99, [((0, 0, 6.5, 6.5), 1)])
    assert resolve_without_weights(load_config("finetune"), split).grid.size == 32


def test_finetune_trains_trunk_on_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    config = resolve_without_weights(load_config("finetune"))
    assert (config.freeze, config.cached_views) == (0, 0)


def test_voc_uses_paper_grid_and_loss():
    config = load_config("voc")
    assert (config.keep, config.grid, config.loss) == ("last", defaults().grid, defaults().loss)
    assert all(load_config(name).start != "random" for name in list_recipes() if name.startswith("voc"))


def test_schedule_defaults_are_valid_for_any_length():
    configs = [resolve_voc(steps=steps) for steps in (1, 30, 5_000, 500_000, 50_000_000)]
    for config in configs:
        assert config.stages.imitate.steps + config.stages.crops.steps < config.steps
        assert config.optimizer.warmup_steps <= max(1, config.steps / 10)
    short_run, long_run = configs[2:4]
    assert (short_run.augment.mosaic, short_run.augment.blend) == (0, 0)
    assert min(long_run.augment.mosaic, long_run.augment.blend) > 0
    assert (short_run.stages.whole.freeze, long_run.stages.whole.freeze) == (2, 0)
    assert resolve_voc(steps=5_000, start="random").stages.whole.freeze == 0
    assert long_run.optimizer.weight_decay < short_run.optimizer.weight_decay


def test_stage_steps_match_pixel_shares():
    config = resolve_voc(steps=5_000)
    imitate_steps, crops_steps = config.stages.imitate.steps, config.stages.crops.steps
    pixels = np.array([imitate_steps, crops_steps, 5_000 - imitate_steps - crops_steps]) * np.square([192, 256, 448])
    assert pixels / pixels.sum() == pytest.approx([0.25, 0.5, 0.25], abs=0.01)


def test_pretrained_trunk_skips_distillation(detector, tmp_path):
    yj.save(extract_trunk(detector), tmp_path / "trunk")
    config = resolve_voc(start=str(tmp_path / "trunk"), input_size=224)
    assert (config.distil.imitate, config.stages.imitate.steps, config.optimizer.trunk_rate) == (False, 0, 0.1)
    assert config.network.head == "dense_tied"
    assert config.stages.crops.steps > 0


def test_random_start_disables_distillation_and_freezing():
    config = resolve_voc(steps=5_000, start="random")
    assert (config.distil.imitate, config.stages.imitate.steps) == (False, 0)
    assert (config.stages.crops.freeze, config.stages.whole.freeze) == (0, 0)


def test_other_grid_size_selects_untied_head():
    config = resolve_voc(**{"grid.size": 14})
    assert (config.network.head, config.network.dropout, config.stages.crops.steps) == ("dense", 0.5, 0)


def test_voc_fast_distills_without_crops_stage():
    config = resolve_config(load_config("voc_fast"), LARGE_SPLIT)
    assert (config.distil.imitate, config.freeze, config.stages.crops.steps) == (True, 0, 0)
    assert config.stages.imitate.steps > 0


def test_voc_paper_requires_pretrained_trunk():
    with pytest.raises(yj.UserError, match=r"--config\.start=extraction\.conv\.weights"):
        resolve_config(load_config("voc_paper"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.head": "dense_tied", "grid.size": 14}, "needs a cell"),
        ({"network.head": "dense", "stages.crops.share": 0.5}, "crops stage needs"),
        ({"start": "random", "stages.imitate.share": 0.5}, "imitate stage needs"),
        ({"distil.imitate": False}, "contradicts config.start=imitate"),
        ({"stages.crops.input_size": 200}, "multiple of 64"),
        ({"stages.crops.share": 0.9}, "less than 1"),
        ({"freeze": "all"}, "would freeze random weights"),
        ({"steps": 5, "stages.crops.steps": 5}, "none of the run"),
        ({"steps": 5, "minutes": 5}, "Give one of them"),
    ],
)
def test_resolve_rejects_contradictory_options(overrides, message):
    with pytest.raises(yj.UserError, match=message):
        resolve_voc(**overrides)


def test_resolve_reuses_previous_values_when_run_grows():
    first_config = resolve_voc(steps=5000).to_dict()
    longer_config = resolve_config(load_config("voc", {"steps": 500_000}), LARGE_SPLIT, first_config)
    assert longer_config.to_dict() == first_config | {"steps": 500_000}


def test_migrate_config_keeps_objective_of_previous_release():
    saved_config = json.loads(json.dumps(resolve_voc(**{"loss.centre": 0}).to_dict()))
    saved_config["neighbours"] = {"weight": 1.0, "radius": 1.5}
    saved_config["distil"] |= {"imitate": False, "share": 0.25}
    migrated = migrate_config(saved_config | {DERIVED_KEY: {"steps": 1}})
    assert (migrated["distil"]["imitate"], migrated["neighbours"]["centre"]) == (True, 6.0)
    assert "share" not in migrated["distil"]
    current = migrate_config(saved_config | {DERIVED_KEY: {"steps": 1, "config_version": 2}})
    assert current["distil"]["imitate"] is False
