"""Every training option, with its type, default, range and description.

Validation, the suggestion for an unknown option, `train --help` and the table in docs/configs.md all come from
`OPTIONS`. This module imports neither JAX nor NumPy, so that `--help` is fast.
"""

import dataclasses
import difflib
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from yolo_jax.errors import UserError, validate_choice

AUTO = "auto"  # Replaced by a value in resolve.py.
ALL = "all"
MAX_NUMBER = 2**31  # Exclusive: step counts and seeds are int32 on the device.
BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False}
TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Range:
    """An interval of valid numbers."""

    low: float = 0
    high: float = MAX_NUMBER
    includes_low: bool = True
    includes_high: bool = False

    def __contains__(self, value: float) -> bool:
        is_above_low = value >= self.low if self.includes_low else value > self.low
        is_below_high = value <= self.high if self.includes_high else value < self.high
        return is_above_low and is_below_high

    def __str__(self) -> str:
        lower_bound = f"at least {self.low:g}" if self.includes_low else f"above {self.low:g}"
        if self.high == MAX_NUMBER:
            return lower_bound
        return f"{lower_bound} and {'at most' if self.includes_high else 'below'} {self.high:g}"


POSITIVE = Range(includes_low=False)
BELOW_ONE = Range(0, 1)
FRACTION = Range(0, 1, includes_high=True)
FACTOR = Range(1, 10, includes_high=True)


@dataclasses.dataclass(frozen=True)
class Option:
    """One config option.

    Attributes:
      type: `bool`, `int`, `float` or `str`.
      default: its value in `defaults()`.
      description: for `--help` and docs/configs.md.
      range: the valid values of a number.
      choices: the valid values of a string. If empty, the code that uses the option validates it.
      sentinels: strings that it accepts in addition to values of `type`, such as "auto".
      search_terms: other names for the same thing. They are not accepted, but lead to this option as a suggestion.
    """

    type: type
    default: Any
    description: str
    range: Range = Range()
    choices: tuple[str, ...] = ()
    sentinels: tuple[str, ...] = ()
    search_terms: tuple[str, ...] = ()


OR_AUTO = (AUTO,)

# fmt: off
OPTIONS: dict[str, Option] = {
    "recipe": Option(str, "", "The name or path that this config was loaded from. It is set automatically."),
    "task": Option(str, "detect", "Train a detector, or pretrain a trunk.", choices=("detect", "classify", "distil")),

    "data": Option(str, "", "The dataset, as for --data.", search_terms=("dataset",)),
    "train_split": Option(str, "train", "The training split. Join splits with +."),
    "eval_split": Option(str, "val", "The evaluation split. Empty disables evaluation.", search_terms=("val_split",)),
    "use_difficult": Option(bool, False, "Also train on objects that are marked difficult."),
    "input_size": Option(
        int, 448, "The side of the square that images are resized to, in pixels.", POSITIVE, sentinels=OR_AUTO,
        search_terms=("image_size", "img_size", "imgsz", "resolution")),
    "tile_size": Option(
        int, 0, "Train and predict on square tiles of this many image pixels, each resized to input_size. 0 uses whole "
        "images. auto uses tiles if the objects are too small for that.", sentinels=OR_AUTO,
        search_terms=("tiles", "tiling", "slice_size", "sahi")),
    "canvas_size": Option(
        int, 0, "The side, in pixels, that training images are resized to before they are cropped. 0 derives it from "
        "input_size. With a small input_size, a larger value gives sharper crops."),

    "network.trunk": Option(
        str, "paper", "The trunk (backbone) architecture. See docs/networks.md.", search_terms=("backbone",)),
    "network.head": Option(str, "dense", "The head architecture. See docs/networks.md.", sentinels=OR_AUTO),
    "network.batch_norm": Option(bool, True, "Batch normalization after each convolution."),
    "network.trunk_width": Option(
        float, 1.0, "The trunk's channel multiplier.", POSITIVE, search_terms=("width", "backbone_width")),
    "network.head_width": Option(float, 1.0, "The head's channel multiplier.", POSITIVE),
    "network.dropout": Option(float, 0.5, "The head's dropout rate.", BELOW_ONE, sentinels=OR_AUTO),

    "grid.size": Option(
        int, 7, "S: the cells along each side. C, the number of classes, comes from the data.", POSITIVE,
        sentinels=OR_AUTO, search_terms=("s", "grid_size")),
    "grid.boxes": Option(
        int, 2, "B: the box predictors per cell.", POSITIVE, search_terms=("b", "num_boxes"), sentinels=OR_AUTO),
    "grid.encoding": Option(
        str, "root", "root predicts x, y, sqrt(w) and sqrt(h); sides predicts log distances to the four box sides "
        "(LTRB distances, as in FCOS).", choices=("root", "sides"), sentinels=OR_AUTO),
    "grid.activation": Option(
        str, "linear", "logistic applies a sigmoid to confidences and a softmax to classes.",
        choices=("linear", "logistic"), sentinels=OR_AUTO),

    "start": Option(
        str, "random", "The initial weights: random; imitate (random, with near-identity initialization and feature "
        "distillation); hub (pretrained, from the Hugging Face Hub); a bundled detector's name; or a path. "
        "See docs/networks.md.", search_terms=("init", "pretrained", "weights", "checkpoint", "init_from")),
    "start_classes": Option(
        str, "", "The class names, if start is a Darknet file: a .names file, or a comma-separated list."),
    "new_head": Option(bool, False, "Use only the trunk of the initial model, with a new network.head."),
    "interpolation": Option(
        float, 1.0, "The model that is evaluated and saved is initial + interpolation x (trained - initial) weights. "
        "keep=best also tries half of it, 0.5 and 1, and selects a larger value only if it is clearly better.",
        Range(0, 1, includes_low=False, includes_high=True), sentinels=OR_AUTO, search_terms=("wise_ft", "alpha")),
    "freeze": Option(
        int, 0, "Freeze the first N trunk stages (layer groups), including their batch statistics.",
        sentinels=(ALL, AUTO), search_terms=("freeze_backbone", "frozen_stages")),
    "cached_views": Option(
        int, 0, "With freeze=all, train the head on cached trunk features of this many views per image. A view is a "
        "copy of the image with one fixed augmentation.", sentinels=OR_AUTO),

    "distil.imitate": Option(
        bool, AUTO, "Add feature distillation from the teacher to detection training. auto is true if start=imitate.",
        sentinels=OR_AUTO, search_terms=("distillation", "distill")),
    "distil.teacher": Option(str, "dinov2_small", "The teacher: a trunk that has weights on the Hugging Face Hub."),
    "distil.teacher_file": Option(str, "", "A local copy of the teacher's weights."),
    "distil.teacher_size": Option(int, 224, "The teacher's input size, in pixels.", POSITIVE),
    "distil.detail": Option(
        int, 2, "The upsampling factor: each trunk position predicts detail x detail teacher positions.", POSITIVE,
        search_terms=("upsample_factor",)),
    "distil.extents": Option(
        float, 0.7, "The gradient norm of the auxiliary box regression, relative to that of the distillation loss."),

    "stages.imitate.share": Option(
        float, 0.0, "The fraction of the run's input pixels (steps x batch size x input size squared) that is "
        "processed in the imitate training stage, which only distills.", BELOW_ONE, sentinels=OR_AUTO),
    "stages.imitate.steps": Option(int, 0, "The imitate stage's length in steps. It takes precedence over share."),
    "stages.imitate.input_size": Option(
        int, 192, "The imitate stage's crop size, in pixels.", POSITIVE, sentinels=OR_AUTO),
    "stages.imitate.scale": Option(
        float, 0.55, "The size of objects in the imitate stage, relative to their size at inference.", POSITIVE),
    "stages.crops.share": Option(
        float, 0.0, "The fraction of the run's input pixels that is processed in the crops training stage, which "
        "trains detection on crops.", BELOW_ONE, sentinels=OR_AUTO),
    "stages.crops.steps": Option(int, 0, "The crops stage's length in steps. It takes precedence over share."),
    "stages.crops.input_size": Option(int, 256, "The crops stage's crop size, in pixels.", POSITIVE, sentinels=OR_AUTO),
    "stages.crops.scale": Option(
        float, 0.7, "The size of objects in the crops stage, relative to their size at inference.", POSITIVE),
    "stages.crops.freeze": Option(
        int, 0, "Freeze the first N trunk stages (layer groups) during the crops training stage.",
        sentinels=OR_AUTO),
    "stages.whole.freeze": Option(
        int, 0, "Freeze the first N trunk stages (layer groups) during the final, full-resolution "
        "training stage.", sentinels=OR_AUTO),

    "augment.enabled": Option(bool, True, "false disables all augmentation."),
    "augment.jitter": Option(
        float, 0.2, "The maximum shift of each crop edge, as a fraction of the image side.",
        Range(0, 0.45, includes_high=True), search_terms=("translate",)),
    "augment.zoom": Option(float, 1.0, "The maximum factor by which the crop then grows or shrinks.", FACTOR),
    "augment.mirror": Option(
        bool, True, "Flip half of the images horizontally.",
        search_terms=("flip", "hflip", "fliplr", "horizontal_flip")),
    "augment.saturation": Option(float, 1.5, "The maximum saturation factor, up or down.", FACTOR),
    "augment.exposure": Option(
        float, 1.5, "The maximum exposure factor, up or down.", FACTOR, search_terms=("brightness",)),
    "augment.hue": Option(
        float, 0.0, "The maximum hue shift, as a fraction of the color wheel.", Range(0, 0.5, includes_high=True)),
    "augment.mosaic": Option(float, 0.0, "The probability of a mosaic of four images.", FRACTION, sentinels=OR_AUTO),
    "augment.blend": Option(
        float, 0.0, "The probability of mixup: the mean of two images.", FRACTION, sentinels=OR_AUTO,
        search_terms=("mixup",)),
    "augment.min_visible": Option(
        float, 0.0, "An object is dropped if a crop shows less than this fraction of it.", FRACTION),

    "loss.centre": Option(
        float, 5.0, "The weight of the box center term (lambda_coord).", search_terms=("lambda_coord", "coord_scale"),
        sentinels=OR_AUTO),
    "loss.size": Option(
        float, 5.0, "The weight of the box size term (lambda_coord).", search_terms=("lambda_coord", "coord_scale"),
        sentinels=OR_AUTO),
    "loss.object": Option(
        float, 1.0, "The confidence weight of responsible predictors.", search_terms=("lambda_obj", "object_scale")),
    "loss.no_object": Option(
        float, 0.5, "The confidence weight of all other predictors (lambda_noobj).",
        search_terms=("lambda_noobj", "noobj", "noobject_scale"), sentinels=OR_AUTO),
    "loss.classes": Option(
        float, 1.0, "The weight of the class term.", search_terms=("lambda_class", "lambda_cls", "class_scale"),
        sentinels=OR_AUTO),
    "loss.box_error": Option(
        str, "squared", "squared is the paper's; squared_no_root compares w and h, not their square roots; "
        "diou is Distance-IoU.", search_terms=("sqrt", "box_loss"), sentinels=OR_AUTO),
    "loss.score_error": Option(
        str, "squared", "squared, or cross_entropy, which needs grid.activation=logistic.", sentinels=OR_AUTO),
    "loss.radius": Option(
        float, 0.0, "Center sampling: an object is also assigned to the cells within this distance of its center, in "
        "cells. 0 disables it.", sentinels=OR_AUTO),
    "loss.core": Option(
        float, 0.8, "Center sampling assigns only cells that lie inside the object's box, after the box is scaled "
        "about its center by this factor.", sentinels=OR_AUTO),
    "loss.balance": Option(
        float, 0.0, "An object's box and class losses are divided by (number of assigned cells) ** balance. "
        "At 1, all objects weigh the same.", sentinels=OR_AUTO),

    "neighbours.weight": Option(
        float, 0.0, "The weight of the neighbor loss, which trains the box and class, but not the confidence, of the "
        "cells around an object's center."),
    "neighbours.radius": Option(float, 1.5, "The neighbor loss's radius, in cells."),
    "neighbours.centre": Option(
        float, AUTO, "The neighbor loss's center weight. auto is 1.2 x loss.centre.", sentinels=OR_AUTO),
    "neighbours.size": Option(
        float, AUTO, "The neighbor loss's size weight. auto is 1.2 x loss.size.", sentinels=OR_AUTO),
    "neighbours.classes": Option(
        float, AUTO, "The neighbor loss's class weight. auto is loss.classes.", sentinels=OR_AUTO),

    "optimizer.name": Option(str, "sgd", "The optimizer.", choices=("sgd", "adamw", "muon")),
    "optimizer.learning_rate": Option(float, 1e-2, "The peak learning rate.", POSITIVE, search_terms=("lr", "lr0")),
    "optimizer.schedule": Option(
        str, "paper", "paper divides the rate by 10 at 75/135 and 105/135 of the run; linear is constant for 40 "
        "percent of the run, then decays to zero.", choices=("paper", "cosine", "linear"),
        search_terms=("scheduler", "lr_schedule")),
    "optimizer.warmup_steps": Option(
        int, 600, "The steps of linear warm-up from a tenth of the learning rate, in each training stage.",
        sentinels=OR_AUTO, search_terms=("warmup",)),
    "optimizer.momentum": Option(
        float, 0.9, "SGD's and Muon's momentum, and Adam's first beta.", BELOW_ONE, search_terms=("beta1", "b1")),
    "optimizer.weight_decay": Option(
        float, 5e-4, "Weight decay, applied to kernels only.", sentinels=OR_AUTO, search_terms=("wd",)),
    "optimizer.loss_scale": Option(
        float, 0.5, "Multiplies the loss, and so the gradients: the paper's learning rates apply to 0.5 x Equation 3. "
        "This is not mixed-precision loss scaling, as the gradients are not unscaled.", POSITIVE),
    "optimizer.clip_norm": Option(
        float, 0.0, "The maximum global gradient norm. 0 disables clipping.",
        search_terms=("grad_clip", "max_grad_norm", "clip")),
    "optimizer.trunk_rate": Option(
        float, 1.0, "The trunk's learning rate multiplier.", sentinels=OR_AUTO, search_terms=("backbone_lr",)),
    "optimizer.average": Option(
        float, 0.0, "The EMA decay of the weights that are evaluated and saved. 0 disables the EMA.", BELOW_ONE,
        sentinels=OR_AUTO, search_terms=("ema", "ema_decay")),

    "batch_size": Option(
        int, 64, "The images per update, over all devices.", POSITIVE, sentinels=OR_AUTO, search_terms=("batch",)),
    "accumulate": Option(
        int, 1, "The microbatches per update (gradient accumulation). Batch statistics are per microbatch.", POSITIVE,
        search_terms=("grad_accum", "accumulation_steps", "gradient_accumulation_steps", "subdivisions")),
    "epochs": Option(float, 135.0, "The run's length in epochs, if steps and minutes are 0.", POSITIVE),
    "steps": Option(
        int, 0, "The run's length in steps.", sentinels=OR_AUTO, search_terms=("iterations", "max_batches")),
    "minutes": Option(float, 0.0, "Choose steps so that the run takes about this long on this host."),
    "seed": Option(int, 0, "Determines the initial weights and, with the step, each batch and its augmentation."),
    "precision": Option(
        str, "auto", "The compute dtype; parameters stay float32. auto is bfloat16 where that is native, except that "
        "a CPU trains convolutions in float32.", choices=("auto", "float32", "bfloat16"),
        search_terms=("dtype", "amp", "mixed_precision")),
    "keep": Option(
        str, "last", "The weights to save. best selects on eval_split, which must not be test.",
        choices=("last", "best")),
    "log_every": Option(int, 10, "The steps per log row.", POSITIVE),
    "evaluations": Option(
        int, 10, "The evaluations per run, at least 100 steps apart.", sentinels=OR_AUTO, search_terms=("eval_every",)),
    "checkpoint_every_seconds": Option(float, 600.0, "The time between checkpoints.", search_terms=("save_every",)),
    "report": Option(bool, True, "Write charts and annotated images at the end."),
}
# fmt: on


def flatten_config(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of nested dictionaries with its dotted name, such as ("grid.size", 7)."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def unflatten_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested dictionaries for values keyed by dotted names."""
    nested: dict[str, Any] = {}
    for name, value in options.items():
        *section_names, key = name.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[key] = value
    return nested


def parse_option(name: str, value: Any) -> Any:
    """Converts a value to its option's type, and validates it.

    Args:
      name: a dotted option name.
      value: a Python value, or command-line text.

    Returns:
      A value of the option's type, or one of its sentinels.

    Raises:
      UserError: if the option does not exist, or the value has the wrong type or is out of range.
    """
    if name not in OPTIONS:
        raise UserError(format_unknown_option(name))
    option, text = OPTIONS[name], str(value)
    if text in option.sentinels:
        return text
    try:
        parsed = BOOLEAN_VALUES[text.lower()] if option.type is bool else option.type(text)
    except KeyError, ValueError:
        expected = " or ".join([TYPE_NAMES[option.type], *option.sentinels])
        raise UserError(f"config.{name} is {text!r}; it must be {expected}.") from None
    if option.choices:
        validate_choice(f"config.{name}", parsed, option.choices)
    if option.type in (int, float) and parsed not in option.range:
        upper_bound = f" and below {MAX_NUMBER:,}" if parsed >= option.range.high == MAX_NUMBER else ""
        raise UserError(f"config.{name} is {parsed}; it must be {option.range}{upper_bound}.")
    return parsed


def format_unknown_option(name: str) -> str:
    """Returns the error message for an option that does not exist, with the options that may have been meant."""
    suggestions = " or ".join(f"config.{suggestion}" for suggestion in suggest_options(name))
    remedy = f"Did you mean {suggestions}?" if suggestions else "train --help lists the options."
    return f"There is no option config.{name}. {remedy}"


def suggest_options(name: str) -> list[str]:
    """Returns the options of section `name`, or else those whose last component or search terms match it best."""
    name = name.lower().replace("-", "_")
    section_options = [option_name for option_name in OPTIONS if option_name.startswith(f"{name}.")]
    if section_options:
        return section_options

    options_by_term: dict[str, list[str]] = {}
    for option_name, option in OPTIONS.items():
        for term in (option_name.rpartition(".")[2], *option.search_terms):
            options_by_term.setdefault(term, []).append(option_name)
    # Only the last components are compared: a shared prefix such as "loss." would make any two names look alike.
    closest_terms = difflib.get_close_matches(name.rpartition(".")[2], options_by_term, n=1, cutoff=0.75)
    if not closest_terms:
        return difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0.9)
    candidates = options_by_term[closest_terms[0]]
    in_same_section = [candidate for candidate in candidates if candidate.split(".")[0] == name.split(".")[0]]
    return in_same_section or candidates


def format_default(option: Option) -> str:
    """Returns the default as it is written on the command line."""
    if isinstance(option.default, float):
        return f"{option.default:g}"
    return str(option.default).lower()


def format_valid_values(option: Option) -> str:
    """Returns a phrase such as "an integer, above 0; or auto"."""
    values = ", ".join(option.choices) or TYPE_NAMES[option.type]
    if option.type in (int, float):
        values += f", {option.range}"
    return "; or ".join([values, *option.sentinels])


def format_options_help() -> str:
    """Returns the list of options for `train --help`."""
    lines = ["config options, with their defaults (each config changes some):"]
    for name, option in OPTIONS.items():
        lines.append(f"  --config.{name}={format_default(option)}")
        text = f"{option.description} [{format_valid_values(option)}]"
        lines += textwrap.wrap(text, width=100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return "\n".join(lines)


def format_options_table() -> str:
    """Returns the Markdown table of docs/configs.md."""
    lines = ["| Option | Default | Values | Description |", "| --- | --- | --- | --- |"]
    for name, option in OPTIONS.items():
        lines.append(f"| `{name}` | {format_default(option)} | {format_valid_values(option)} | {option.description} |")
    return "\n".join(lines)
