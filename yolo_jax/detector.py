"""`Detector`, a trained network as a pytree, and the pure functions that run it."""

import dataclasses
import functools
import logging
import math
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, ScalarLike, Shaped

from yolo_jax.errors import UserError, validate_choice
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.layers import assign_layer_names
from yolo_jax.models.network import Network, Trunk, Variables, get_submodule_variables
from yolo_jax.models.prepare import (
    ACTIVATION_DTYPES,
    PREPARED_COLLECTION,
    apply_prepared,
    apply_trunk,
    prepare_variables,
)
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.models.tying import tie_dense_weights
from yolo_jax.ops.fast.image_resize import resize_batch
from yolo_jax.ops.grid import Grid, decode_bounded_scores
from yolo_jax.ops.nms import Detections, nms
from yolo_jax.ops.preprocessing import Preprocessing, validate_images
from yolo_jax.ops.sharding import is_readable_on_host, with_auto_axes
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.ops.tiling import Tiling
from yolo_jax.runtime.forking import validate_not_forked

logger = logging.getLogger(__name__)

Images = Shaped[Array | np.ndarray, "*batch H W 3"]
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Detector:
    """A network with its weights, as a pytree. The weights are the leaves; all other fields are static.

    Attributes:
      variables: the network's variables, as `network.init` returns them.
      network: a `Network`.
      input_size: the side length of the square that images are resized to.
      class_names: one name per class of the grid.
      preprocessing: the resize method, mean and std. The default maps pixels to -1..1.
      dtype: the `dtype` that was passed to `prepare`.
      score_threshold, iou_threshold: the default NMS thresholds. Training selects them on held-out images.
      aspect_ratios: the range of width / height in the training images. `detect` may tile images outside it.
      split_membership: the checksums of its training and validation images, if known. `evaluate` uses them to exclude
        the training images.
      across_classes: whether NMS is class-agnostic by default. Training selects it with the thresholds.
      label_format: the label format of its training data (voc, yolo, coco, labelme or cvat), or "" if unknown.
      tiling: the tiles that it was trained on, if any. `detect` and `evaluate` split every image into such tiles.

    Raises:
      UserError: if the length of `class_names` is not `grid.classes`.
    """

    variables: Variables = dataclasses.field(repr=False)
    network: Network = dataclasses.field(metadata=STATIC, repr=False)
    input_size: int = dataclasses.field(metadata=STATIC)
    class_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    preprocessing: Preprocessing = dataclasses.field(metadata=STATIC, default=Preprocessing())
    dtype: str = dataclasses.field(metadata=STATIC, default="float32")
    score_threshold: float = dataclasses.field(metadata=STATIC, default=0.2)
    iou_threshold: float = dataclasses.field(metadata=STATIC, default=0.4)
    aspect_ratios: tuple[float, float] = dataclasses.field(metadata=STATIC, default=(0.5, 2.0))
    split_membership: SplitMembership | None = dataclasses.field(metadata=STATIC, default=None, repr=False)
    across_classes: bool = dataclasses.field(metadata=STATIC, default=False)
    label_format: str = dataclasses.field(metadata=STATIC, default="")
    tiling: Tiling = dataclasses.field(metadata=STATIC, default=())

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_names", tuple(self.class_names))  # Static fields must be hashable.
        if len(self.class_names) != self.grid.classes:
            raise UserError(
                f"The grid has {self.grid.classes} classes, but class_names has {len(self.class_names)} entries; "
                "there must be a name for each class."
            )

    @property
    def grid(self) -> Grid:
        """The layout of the network's output."""
        return self.network.head.grid

    @property
    def is_prepared(self) -> bool:
        """Whether this detector is a result of `prepare`."""
        return PREPARED_COLLECTION in self.variables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PretrainedTrunk:
    """A trunk with its weights and the preprocessing that it was trained with, as a pytree."""

    variables: Variables = dataclasses.field(repr=False)
    trunk: nn.Module = dataclasses.field(metadata=STATIC)
    preprocessing: Preprocessing = dataclasses.field(metadata=STATIC)


class NmsOptions(NamedTuple):
    """The optional arguments of `nms`, in its order. Host-side callers accept `max_detections=None` for no limit."""

    score_threshold: Any
    iou_threshold: Any
    max_detections: Any
    across_classes: bool = False

    @classmethod
    def from_detector(
        cls,
        detector: Detector,
        score_threshold: Any,
        iou_threshold: Any,
        max_detections: int | None,
        across_classes: bool | None,
    ) -> Self:
        """Returns the options. A threshold or `across_classes` that is None gets the default of `detector`."""
        return cls(
            detector.score_threshold if score_threshold is None else score_threshold,
            detector.iou_threshold if iou_threshold is None else iou_threshold,
            max_detections,
            detector.across_classes if across_classes is None else across_classes,
        )


def prepare(detector: Detector, dtype: DTypeLike = jnp.float32) -> Detector:
    """Optimizes a detector for inference on this host: folds batch norms, and casts and transforms kernels.

    If the dense layers are block-diagonal with tied blocks, as in `voc_yolov1`, the result has the equivalent
    "dense_tied" head, which skips the zeros. That is not detected in traced weights, so call this outside `jit`.

    Args:
      detector: the detector to optimize.
      dtype: float32, bfloat16 or int8. int8 is bfloat16 with the dense layers of a transformer trunk quantized.

    Returns:
      An equivalent detector, which cannot be saved or trained.

    Raises:
      UserError: if `dtype` is not supported for this trunk, or `detector` is already prepared for another dtype.
    """
    validate_not_forked()
    precision = jnp.dtype(dtype).name
    validate_choice("dtype", precision, ACTIVATION_DTYPES)
    if detector.is_prepared:
        if precision != detector.dtype:
            raise UserError(f"detector is already prepared for {detector.dtype}; prepare the original for {precision}.")
        return detector
    trunk = detector.network.trunk
    if precision == "int8" and (not isinstance(trunk, Trunk) or TRUNKS[trunk.kind].is_convolutional):
        raise UserError("int8 is supported only for the DINOv2 trunks. Use bfloat16 or float32.")
    network, variables = detector.network, detector.variables
    if all(map(is_readable_on_host, jax.tree.leaves(variables))):
        network, variables = tie_dense_weights(network, variables) or (network, variables)
    variables = prepare_variables(network, variables, detector.input_size, precision)
    return dataclasses.replace(detector, network=network, variables=variables, dtype=precision)


def predict(
    detector: Detector,
    images: Images,
    score_threshold: ScalarLike | None = None,
    iou_threshold: ScalarLike | None = None,
    max_detections: int = 100,
    across_classes: bool | None = None,
) -> Detections:
    """Detects objects. This function is pure, and compiles once for each shape of `images`.

    It never tiles. For a detector with a `tiling`, pass tiles, or call `detect`.

    Args:
      detector: a plain or prepared detector.
      images: RGB, [..., H, W, 3], of any size, uint8 or float in 0..1.
      score_threshold, iou_threshold, across_classes: as for `nms`. None selects the default of `detector`.
      max_detections: as for `nms`.

    Returns:
      Detections in descending score order, padded to `max_detections`. Boxes are xyxy in the pixels of `images`,
      clipped to the image. `truncated` is True for each image that had more than `max_detections`.

    Raises:
      UserError: if `images` has the wrong type, shape, dtype or value range.
    """
    validate_not_forked()
    validate_images(images)
    is_concrete_shape = all(isinstance(length, int) for length in images.shape)  # `jax.export` uses symbolic ones.
    if (
        detector.tiling
        and is_concrete_shape
        and max(images.shape[-3:-1]) > max(detector.tiling[-1].size, detector.input_size)
    ):
        _warn_untiled_once(detector.tiling[0].size, images.shape[-3:-1])
    options = NmsOptions.from_detector(detector, score_threshold, iou_threshold, max_detections, across_classes)
    return _predict(detector, images, *options)


@functools.cache
def _warn_untiled_once(tile_size: int, image_shape: tuple[int, ...]) -> None:
    height, width = image_shape
    logger.warning(
        f"yj.predict does not tile images of {width} x {height} pixels, but the detector was trained on tiles of "
        f"{tile_size}, so it will miss most objects. Use yj.detect."
    )


def forward(detector: Detector, images: Images) -> Float[Array, "*batch S S depth"]:
    """Resizes and normalizes images, and applies the network.

    Args:
      detector: a plain or prepared detector.
      images: RGB, [..., H, W, 3], of any size, uint8 or float in 0..1.

    Returns:
      The network's raw output, [..., S, S, 5B + C].

    Raises:
      UserError: if `images` has the wrong type, shape, dtype or value range.
    """
    validate_not_forked()
    validate_images(images)
    return _forward(detector, images)


def features(detector: Detector, images: Images) -> Float[Array, "*batch h w C"]:
    """Resizes and normalizes images, and applies only the trunk.

    Args:
      detector: a plain or prepared detector.
      images: RGB, [..., H, W, 3], of any size, uint8 or float in 0..1.

    Returns:
      The trunk's features, [..., h, w, C].

    Raises:
      UserError: if `images` has the wrong type, shape, dtype or value range.
    """
    validate_not_forked()
    validate_images(images)
    return _compute_features(detector, images)


def get_builtin_trunk(model: Detector | PretrainedTrunk) -> Trunk:
    """Returns the trunk of `model`.

    Raises:
      UserError: if it is a custom module and not a `Trunk`.
    """
    trunk = model.network.trunk if isinstance(model, Detector) else model.trunk
    if not isinstance(trunk, Trunk):
        raise UserError(
            f"This operation requires a built-in yj.Trunk, but the model has the custom trunk {type(trunk).__name__}."
        )
    return trunk


def list_layers(model: Detector | PretrainedTrunk) -> list[tuple[str, nn.Module]]:
    """Returns the layers of `model` in order, each with its path within a collection, such as "trunk/conv1"."""
    trunk_layers = [named_layer for stage in get_builtin_trunk(model).get_stages() for named_layer in stage]
    if isinstance(model, PretrainedTrunk):
        return trunk_layers
    head_layers = assign_layer_names(HEADS[model.network.head.kind])
    return [
        *((f"trunk/{name}", layer) for name, layer in trunk_layers),
        *((f"head/{name}", layer) for name, layer in head_layers),
    ]


def compute_trunk_features(
    pretrained: PretrainedTrunk, images: Images, size: int, dtype: str
) -> Float[Array, "N h w C"]:
    """Applies a trunk in inference mode.

    Args:
      pretrained: the trunk, with plain or prepared variables.
      images: RGB, [N, H, W, 3], uint8 or float in 0..1.
      size: the side length that `images` are resized to.
      dtype: the precision, a key of `ACTIVATION_DTYPES`.

    Returns:
      The features.
    """
    preprocessing = pretrained.preprocessing

    def preprocess(images: Any) -> Array:
        pixels = resize_batch(images, size, preprocessing.resize)
        return preprocessing.normalize(pixels).astype(ACTIVATION_DTYPES[dtype])

    return apply_trunk(pretrained.trunk, pretrained.variables, images, size, preprocess)


@jax.jit
@with_auto_axes("images", example_rank=3)
def _compute_features(detector: Detector, images: Array) -> Array:
    batch_shape, image_shape = images.shape[:-3], images.shape[-3:]
    if math.prod(batch_shape) == 0:
        example = jax.eval_shape(_compute_features, detector, jax.ShapeDtypeStruct(image_shape, images.dtype))
        return jnp.zeros((*batch_shape, *example.shape), example.dtype)
    variables = get_submodule_variables(detector.variables, "trunk")
    trunk = PretrainedTrunk(variables, detector.network.trunk, detector.preprocessing)
    feature_maps = compute_trunk_features(trunk, images.reshape(-1, *image_shape), detector.input_size, detector.dtype)
    return feature_maps.reshape(*batch_shape, *feature_maps.shape[1:])


@jax.jit
@with_auto_axes("images", example_rank=3)
def _forward(detector: Detector, images: Array) -> Array:
    batch_shape, image_shape = images.shape[:-3], images.shape[-3:]
    if math.prod(batch_shape) == 0:
        return jnp.zeros((*batch_shape, *detector.grid.shape))
    feature_maps = _compute_features(detector, images.reshape(-1, *image_shape))
    output = apply_prepared(detector.network.head, get_submodule_variables(detector.variables, "head"), feature_maps)
    return jnp.reshape(output, (*batch_shape, *detector.grid.shape))


@functools.partial(jax.jit, static_argnames=("max_detections", "across_classes"))
@with_auto_axes("images", example_rank=3)
def _predict(
    detector: Detector,
    images: Array,
    score_threshold: ScalarLike,
    iou_threshold: ScalarLike,
    max_detections: int,
    across_classes: bool,
) -> Detections:
    boxes, scores = decode_bounded_scores(_forward(detector, images), detector.grid)
    detections = nms(boxes, scores, score_threshold, iou_threshold, max_detections, across_classes)
    height, width = images.shape[-3:-1]
    scale = jnp.broadcast_to(jnp.array([width, height, width, height], jnp.float32), detections.boxes.shape)
    return detections._replace(boxes=detections.boxes.clip(0, 1) * scale)
