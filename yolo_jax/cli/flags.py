"""The flags of every command. This module imports neither JAX nor NumPy, so that --help is fast."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_jax import __version__
from yolo_jax.errors import UserError
from yolo_jax.runtime.paths import parse_path

CONFIG_OVERRIDE_PREFIX = "--config."
TRAINING_COMMANDS = ("train", "pretrain")
MAX_INTEGER_FLAG = 100_000
LABEL_FORMATS = ("voc", "yolo", "labelme", "coco", "cvat")
DATA_HELP = "a directory of labeled images (such as VOC XML, YOLO text or COCO JSON) or of VOC archives, or a TFDS name"


class _CommandParser(argparse.ArgumentParser):
    """Appends the config schema to the help of the training commands."""

    def format_help(self) -> str:
        help_text = super().format_help()
        if not self.get_default("has_config_options"):
            return help_text
        from yolo_jax.training.config.schema import format_options_help  # Lazy, since it imports ml_collections.

        return f"{help_text}\n{format_options_help()}\n"


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses a command line.

    Args:
      arguments: the command's name and its flags, without the program name.

    Returns:
      The flags, with the command's name in `command` and the `--config.OPTION=VALUE` flags in the dict `overrides`.

    Raises:
      SystemExit: after --help or --version, or if a flag is invalid.
    """
    parser = argparse.ArgumentParser("yolo-jax", description="YOLOv1 in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)
    for name, description, add_flags in (
        ("train", "Train a detector. Running the same command again resumes the run.", _add_train_flags),
        ("evaluate", "Compute the VOC mAP of a detector or of VOC result files.", _add_evaluate_flags),
        ("predict", "Detect objects in images, videos and streams.", _add_predict_flags),
        ("check", "Validate a labeled dataset and print its statistics.", _add_check_flags),
        ("pretrain", "Pretrain a trunk (backbone), with --config=classify or --config=distil.", _add_train_flags),
        ("export", "Export a detector as a model file, a jax.export artifact or ONNX.", _add_export_flags),
    ):
        add_flags(subparsers.add_parser(name, help=description, description=description, allow_abbrev=False))

    overrides: dict[str, str] = {}
    if arguments and arguments[0] in TRAINING_COMMANDS:
        arguments, overrides = _extract_config_overrides(arguments)
    return parser.parse_args(arguments, argparse.Namespace(overrides=overrides))


def _extract_config_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates the `--config.OPTION` flags, whose names are unknown to argparse, from the other arguments."""
    other_arguments = []
    overrides = {}
    pending_arguments = list(arguments)
    while pending_arguments:
        argument = pending_arguments.pop(0)
        if not argument.startswith(CONFIG_OVERRIDE_PREFIX):
            other_arguments.append(argument)
            continue
        option, equals_sign, value = argument.removeprefix(CONFIG_OVERRIDE_PREFIX).partition("=")
        if not equals_sign:
            has_separate_value = pending_arguments and not pending_arguments[0].startswith("--")
            value = pending_arguments.pop(0) if has_separate_value else "true"
        overrides[option] = value
    return other_arguments, overrides


def _parse_fraction(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def _parse_positive_integer(text: str) -> int:
    try:
        if 1 <= int(text) <= MAX_INTEGER_FLAG:
            return int(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {MAX_INTEGER_FLAG:,}")


def _parse_tiles(text: str) -> int | str:
    return text if text == "auto" else _parse_positive_integer(text)


def _parse_path_flag(text: str) -> Path:
    try:
        return parse_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _add_flag(parser: argparse._ActionsContainer, name: str, help_text: str, **options: Any) -> None:
    """Adds `--some-name`, and also `--some_name`, the spelling of absl flags."""
    underscore_name = "--" + name.removeprefix("--").replace("-", "_")
    parser.add_argument(*dict.fromkeys([name, underscore_name]), help=help_text, **options)


def _add_path_flag(parser: argparse.ArgumentParser, name: str, metavar: str, help_text: str, **options: Any) -> None:
    _add_flag(parser, name, help_text, type=_parse_path_flag, metavar=metavar, **options)


def _add_integer_flag(parser: argparse.ArgumentParser, name: str, help_text: str, **options: Any) -> None:
    _add_flag(parser, name, help_text, type=_parse_positive_integer, metavar="N", **options)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    _add_path_flag(
        parser,
        "--model",
        "MODEL",
        "a run directory, checkpoint, model file or Darknet .weights file; or a bundled detector: voc_accurate "
        "(default), voc_realtime or voc_yolov1",
    )
    _add_flag(parser, "--classes", "the class names of a Darknet file: a .names file, or a comma-separated list")
    _add_integer_flag(parser, "--input-size", "the network's input size in pixels (default: the model's)")


def _add_inference_flags(parser: argparse.ArgumentParser) -> None:
    _add_flag(
        parser,
        "--tiles",
        "the number of tiles along the longer side, for small objects; 1 disables tiling (default: auto, which uses "
        "the tiles that the model was trained on, and otherwise tiles only very wide or tall images)",
        type=_parse_tiles,
        default="auto",
        metavar="auto|N",
    )
    _add_flag(
        parser,
        "--precision",
        "default: the fastest on this CPU for voc_accurate and voc_realtime, and float32 for other models",
        choices=("auto", "float32", "bfloat16", "int8"),
        default="auto",
    )


def _add_nms_flags(parser: argparse.ArgumentParser) -> None:
    score_help = "keep detections that score above this (default: the model's)"
    _add_flag(parser, "--score-threshold", score_help, type=_parse_fraction, metavar="SCORE")
    iou_help = "NMS suppresses boxes whose IoU exceeds this (default: the model's)"
    _add_flag(parser, "--iou-threshold", iou_help, type=_parse_fraction, metavar="IOU")
    _add_integer_flag(parser, "--max-detections", "the maximum per image (default: no limit; 100 in an export)")
    agnostic_help = "use class-agnostic NMS, in which a box also suppresses other classes (default: the model's)"
    _add_flag(parser, "--across-classes", agnostic_help, action=argparse.BooleanOptionalAction)


def _add_distributed_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("multiple hosts", "These are detected automatically on a TPU slice and in Slurm.")
    _add_flag(group, "--coordinator", "the address on which process 0 listens", metavar="HOST:PORT")
    _add_flag(group, "--processes", "the number of processes; 1 disables distributed execution", type=int, metavar="N")
    _add_flag(group, "--process-id", "the index of this process, from 0", type=int, metavar="INDEX")


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    config_help = "a config file, or the name of a packaged config: demo, finetune, voc, ..."
    _add_flag(parser, "--config", config_help, required=True)
    _add_flag(parser, "--data", DATA_HELP)
    _add_flag(parser, "--workdir", "the run directory, local or gs://... (default: runs/CONFIG_NAME)")
    _add_distributed_flags(parser)
    parser.set_defaults(has_config_options=True)


def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    _add_path_flag(
        parser, "--detections", "DIRECTORY", "evaluate these VOC result files (comp4_det_*.txt), not a model"
    )
    _add_flag(parser, "--data", f"{DATA_HELP} (default: the run's dataset)")
    _add_flag(
        parser,
        "--split",
        "such as test, val+test or 'test[:10%%]' (default: the run's eval_split; on other data test, else val, else "
        "every image that the model was not trained on)",
    )
    _add_flag(
        parser,
        "--class-map",
        "map the dataset's class names to the model's, as in motorcycle=motorbike,tv=tvmonitor",
        metavar="DATA=MODEL,...",
    )
    metric_help = "11-point AP (voc07) or all-point AP (area) (default: voc07 on VOC 2007, area on other data)"
    _add_flag(parser, "--metric", metric_help, choices=("voc07", "area"))
    _add_flag(
        parser, "--iou", "the IoU threshold for a true positive (default: 0.5)", type=_parse_fraction, default=0.5
    )
    _add_flag(parser, "--across-classes", "use class-agnostic NMS (default: per class)", action="store_true")
    _add_inference_flags(parser)
    _add_path_flag(parser, "--json", "FILE", "write the metrics as JSON")
    _add_path_flag(
        parser, "--report", "DIRECTORY", "write charts, sample images and suspected label errors, and compute COCO AP"
    )
    _add_path_flag(parser, "--comp4", "DIRECTORY", "write the detections in the VOC devkit's format")
    _add_path_flag(parser, "--coco", "FILE", "write the detections as COCO results, and also compute COCO AP")
    _add_distributed_flags(parser)


def _add_predict_flags(parser: argparse.ArgumentParser) -> None:
    inputs_help = "images, videos, directories or glob patterns; or one camera, such as 0, or one stream URL"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs_help)
    _add_model_flags(parser)
    _add_nms_flags(parser)
    _add_inference_flags(parser)
    _add_flag(parser, "--only", "keep only these classes", type=lambda text: text.split(","), metavar="NAME,NAME")
    _add_integer_flag(parser, "--every", "process every Nth frame of a video", default=1)
    output_help = "write annotated images and videos (default: predictions, unless another output is requested)"
    _add_path_flag(parser, "--output", "DIRECTORY", output_help)
    _add_flag(parser, "--show", "display the annotated images in a window", action="store_true")
    _add_integer_flag(parser, "--line-width", "the line width of boxes, in pixels")
    _add_flag(parser, "--hide-labels", "do not draw class names", action="store_true")
    _add_flag(parser, "--hide-scores", "do not draw scores", action="store_true")
    _add_flag(
        parser, "--stages", "also draw each image's grid, all of its boxes and its class map", action="store_true"
    )
    _add_path_flag(parser, "--json", "FILE", "write the detections as JSON")
    _add_path_flag(parser, "--csv", "FILE", "write the detections as CSV")
    labels_help = "write the images and their pre-labels as a dataset, for a labeling tool and for --data"
    _add_path_flag(parser, "--labels", "DIRECTORY", labels_help)
    format_help = "the format for --labels (default: that of the model's training data, else voc)"
    _add_flag(parser, "--label-format", format_help, choices=LABEL_FORMATS)
    _add_path_flag(parser, "--yolo", "DIRECTORY", "write the detections as YOLO text labels")
    _add_path_flag(parser, "--coco", "FILE", "write the detections as COCO results")
    _add_path_flag(parser, "--coco-ids", "FILE", "a COCO annotation file with the image and category ids for --coco")


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    _add_flag(parser, "--data", DATA_HELP, required=True)
    _add_path_flag(parser, "--json", "FILE", "write the counts and every problem as JSON")
    sheet_help = "write a contact sheet of labeled and augmented samples (default: %(default)s)"
    _add_path_flag(parser, "--sheet", "FILE", sheet_help, default="runs/check/samples.jpg")
    _add_flag(
        parser, "--config", "the config whose augmentation the sheet shows (default: finetune)", default="finetune"
    )


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    output_help = "the file extension selects the format: .safetensors, .jax or .onnx"
    _add_path_flag(parser, "--output", "FILE", output_help, required=True)
    _add_nms_flags(parser)
    form_help = "the ONNX input: one image of any size (default), a batch, or a fixed-size input without NMS"
    _add_flag(parser, "--form", form_help, choices=("image", "batch", "raw"), default="image")
    hub_help = "omit an unmodified Hugging Face Hub trunk from a model file; it is downloaded on load"
    _add_flag(parser, "--trunk-from-hub", hub_help, action="store_true")
    _add_integer_flag(parser, "--bits", "quantize the weights of a model file to N bits, from 4 to 8")
