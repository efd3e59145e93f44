"""The option schema: validation, suggestions, `--help` and the table in the docs."""

import dataclasses
from pathlib import Path

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from yolo_jax.ops.augment import AUGMENTATION_RANGES, Augmentation
from yolo_jax.training.config import defaults, load_config, schema


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("batch_size", "many", "an integer or auto"),
        ("batch_size", "0", "above 0"),
        ("seed", str(2**31), "below 2,147,483,648"),
        ("augment.mirror", "perhaps", "true or false"),
        ("augment.zoom", "0.5", "at least 1 and at most 10"),
        ("optimizer.momentum", "1", "below 1"),
        ("optimizer.learning_rate", "nan", "above 0"),
        ("optimizer.learning_rate", "auto", "a number"),
        ("precision", "half", "one of"),
    ],
)
def test_load_config_rejects_invalid_value(name, value, message):
    with pytest.raises(yj.UserError, match=f"config.{name} .*{message}"):
        load_config("voc", {name: value})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("loss.lambda_coord", ["loss.centre", "loss.size"]),
        ("lambda_noobj", ["loss.no_object"]),
        ("loss.center", ["loss.centre"]),
        ("batchsize", ["batch_size"]),
        ("learning_rate", ["optimizer.learning_rate"]),
        ("optimizer.lr", ["optimizer.learning_rate"]),
        ("network.backbone", ["network.trunk"]),
        ("augment.mixup", ["augment.blend"]),
        ("optimizer.ema_decay", ["optimizer.average"]),
        ("grid.S", ["grid.size"]),
        ("grid", ["grid.size", "grid.boxes", "grid.encoding", "grid.activation"]),
        ("loss.focal_gamma", []),
    ],
)
def test_suggest_options_matches_standard_terms(name, expected):
    assert schema.suggest_options(name) == expected


def test_unknown_option_is_suggested_for_flags_assignments_and_files(tmp_path):
    message = r"no option config\.loss\.lambda_coord\. Did you mean config\.loss\.centre or config\.loss\.size"
    with pytest.raises(yj.UserError, match=message):
        load_config("voc", {"loss.lambda_coord": 1})
    with pytest.raises(AttributeError, match=message):
        yj.get_config("voc").loss.lambda_coord = 1
    source = "from yolo_jax.training.config import defaults\ndef get_config():\n defaults().loss.lambda_coord = 3"
    with pytest.raises(yj.UserError, match=message):
        yj.get_config(write_file(tmp_path / "typo.py", source))


def test_defaults_are_valid():
    for name, option in schema.OPTIONS.items():
        assert schema.parse_option(name, option.default) == option.default


def test_defaults_match_loss_rule_and_augmentation():
    assert defaults().loss.to_dict() == dataclasses.asdict(yj.LossRule())
    assert defaults().augment.to_dict() == dataclasses.asdict(Augmentation())
    for name, (low, high) in AUGMENTATION_RANGES.items():
        assert schema.OPTIONS[f"augment.{name}"].range == schema.Range(low, high, includes_high=True)


def test_options_help_lists_every_option():
    help_text = schema.format_options_help()
    assert all(f"--config.{name}=" in help_text for name in schema.OPTIONS)
    assert "%" not in help_text  # argparse would read it as a format specifier.


def test_docs_table_matches_schema():
    assert schema.format_options_table() in (Path(__file__).parents[2] / "docs/configs.md").read_text()
