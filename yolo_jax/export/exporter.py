"""`export_model`: validates the options, and writes the format that the file extension selects."""

import dataclasses
import importlib.util
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from yolo_jax.detector import Detector, NmsOptions
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.export.stablehlo import export_stablehlo, is_stablehlo_export
from yolo_jax.runtime.overwrite_guard import Signature, validate_outputs
from yolo_jax.runtime.paths import parse_path
from yolo_jax.weights.loading import find_run_directory
from yolo_jax.weights.model_file import MODEL_FILE_SIGNATURE, validate_inference_settings, write_model_file
from yolo_jax.weights.tied_heads import tie_head

logger = logging.getLogger(__name__)

DEFAULT_MAX_DETECTIONS = 100  # An exported function has outputs of a fixed length.
ONNX_FORMS = ("image", "batch", "raw")
# By file extension: how an earlier export is recognized, and the optional package that writing one needs.
SIGNATURES: dict[str, Signature] = {
    ".safetensors": MODEL_FILE_SIGNATURE,
    ".jax": is_stablehlo_export,
    ".onnx": rb"\x08.\x12\x08yolo_jax",  # The protobuf fields ir_version and producer_name.
}
REQUIRED_PACKAGES = {".onnx": "onnx"}


def export_model(
    detector: Detector,
    path: str | os.PathLike[str],
    *,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    max_detections: int | None = None,
    across_classes: bool | None = None,
    form: str = "image",
    bits: int | None = None,
    trunk_from_hub: bool = False,
) -> None:
    """Writes a detector for deployment. Dense layers that are tied across cells are written as one shared block.

    Args:
      detector: the detector to export. It must not be the result of `prepare`.
      path: the file to write. Its extension selects the format: .onnx, .jax (`jax.export`) or .safetensors (a model
        file). An existing file is replaced only if it is an earlier export of that format.
      score_threshold, iou_threshold, across_classes: as for `nms`. The defaults are the detector's.
      max_detections: as for `nms`, in .onnx and .jax files. The default is 100.
      form: the input of an .onnx file. "image" is one uint8 image of any size, "batch" is several, and "raw" is one
        float32 image at the input size, with no NMS in the graph.
      bits, trunk_from_hub: as for `save`, in a .safetensors file.

    Raises:
      UserError: if an option is out of range or does not apply to the format, `path` may not be replaced, `detector`
        is prepared, or a custom trunk uses an operation that has no ONNX translation.
    """
    path = parse_path(path)
    validate_export_path(path)
    extension = path.suffix.lower()
    _validate_options(extension, max_detections, across_classes, form, bool(bits is not None or trunk_from_hub))
    if detector.is_prepared:
        raise UserError("A prepared detector cannot be exported. Export the detector that was passed to yj.prepare.")
    nms_options = NmsOptions.from_detector(
        detector, score_threshold, iou_threshold, max_detections or DEFAULT_MAX_DETECTIONS, across_classes
    )
    nms_options = nms_options._replace(
        score_threshold=float(nms_options.score_threshold), iou_threshold=float(nms_options.iou_threshold)
    )
    detector = dataclasses.replace(
        detector,
        score_threshold=nms_options.score_threshold,
        iou_threshold=nms_options.iou_threshold,
        across_classes=bool(nms_options.across_classes),
    )
    validate_inference_settings(detector)

    if detector.tiling and extension != ".safetensors":
        logger.warning(
            "The model was trained on tiles of %d pixels, but %s does not tile its input. Pass it crops of that size "
            "that overlap by %d pixels, and merge their detections.",
            detector.tiling[0].size, path, detector.tiling[0].overlap,
        )  # fmt: skip

    if extension == ".safetensors":
        write_model_file(detector, path, trunk_from_hub, bits)
    elif extension == ".jax":
        export_stablehlo(tie_head(detector), nms_options, path)
    else:
        from yolo_jax.export.onnx_model import export_onnx  # onnx is an optional dependency.

        export_onnx(tie_head(detector), nms_options, path, form)


def validate_export_path(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises UserError unless `path` has an available format, is not among `inputs`, and may be replaced."""
    extension = path.suffix.lower()
    validate_choice(f"The file extension of {path}", extension, SIGNATURES)
    package = REQUIRED_PACKAGES.get(extension)
    if package and not importlib.util.find_spec(package):
        raise UserError(f"Writing {extension} files needs another package: pip install {package}")
    validate_outputs([(path, SIGNATURES[extension])], inputs)
    if path.exists() and find_run_directory(path) is not None:
        raise UserError(f"{path} is the model of a run. Choose another name.")


def _validate_options(
    extension: str, max_detections: int | None, across_classes: bool | None, form: str, has_model_file_options: bool
) -> None:
    validate_choice("form", form, ONNX_FORMS)
    if max_detections is not None and (not isinstance(max_detections, int) or max_detections < 1):
        raise UserError(f"max_detections is {max_detections!r}; it must be a positive int.")
    if extension == ".safetensors" and max_detections is not None:
        raise UserError("A model file stores thresholds, but not max_detections (--max-detections).")
    if extension != ".safetensors" and has_model_file_options:
        raise UserError("bits (--bits) and trunk_from_hub (--trunk-from-hub) apply only to .safetensors files.")
    if extension != ".onnx" and form != "image":
        raise UserError("form (--form) applies only to .onnx files.")
    if form == "raw" and (max_detections is not None or across_classes):
        raise UserError(
            "form=raw has no NMS, so it takes neither max_detections (--max-detections) nor across_classes "
            "(--across-classes)."
        )
