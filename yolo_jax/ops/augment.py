"""On-device augmentation: the paper's crop, flip and color jitter, with optional zoom, mosaic and mixup."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects, box_area, box_center, box_size, center_size_to_xyxy
from yolo_jax.ops.preprocessing import validate_images
from yolo_jax.ops.resize import compute_resize_weights, to_unit_range
from yolo_jax.ops.sharding import with_auto_axes
from yolo_jax.ops.targets import validate_objects

MIN_BOX_SIZE = 0.005  # As in Darknet, a cropped box is dropped if its width or height is below this fraction.
PADDING_GRAY = 0.5  # The pixel value where a crop extends beyond the image.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The options of `augment`. The defaults are the paper's. The field names are the `augment.*` config options.

    Attributes:
      enabled: False disables all augmentation.
      jitter: each edge of the crop moves by up to this fraction of the image's side. 0 disables it.
      zoom: the crop is then scaled by a factor from 1 / `zoom` to `zoom`, and translated by up to half of the change
        in its size. 1 disables it.
      mirror: whether to flip images horizontally, with probability 0.5.
      saturation, exposure: HSV saturation and value are multiplied or divided by up to this factor. 1 disables it.
      hue: the hue is shifted by up to this fraction of the color wheel. 0 disables it.
      mosaic: the probability of replacing an image by a 2 x 2 mosaic of images of the batch.
      min_visible: an object is dropped if less than this fraction of its area is inside the crop.
      blend: the probability of mixup, which averages two images of the batch and keeps the objects of both.

    Raises:
      UserError: if a field is out of range.
    """

    enabled: bool = True
    jitter: float = 0.2
    zoom: float = 1.0
    mirror: bool = True
    saturation: float = 1.5
    exposure: float = 1.5
    hue: float = 0.0
    mosaic: float = 0.0
    min_visible: float = 0.0
    blend: float = 0.0

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in AUGMENTATION_RANGES.items():
            value = getattr(self, name)
            if not minimum <= value <= maximum:
                raise UserError(f"augment.{name} is {value}; it must be from {minimum} (off) to {maximum}.")


AUGMENTATION_RANGES = {
    "jitter": (0, 0.45), "hue": (0, 0.5), "mosaic": (0, 1), "blend": (0, 1), "min_visible": (0, 1),
    "zoom": (1, 10), "saturation": (1, 10), "exposure": (1, 10),
}  # fmt: skip
PAPER_AUGMENTATION = Augmentation()
IDENTITY_AUGMENTATION = Augmentation(jitter=0, mirror=False, saturation=1, exposure=1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CropSpec:
    """Square crops of `size` pixels, each covering the fraction `extent` of an image's side before jitter and zoom."""

    size: int
    extent: float = 1.0


class _CropWindow(NamedTuple):
    box: Float[Array, "4"]  # xyxy, as fractions of the image.
    is_flipped: Bool[Array, ""]


class _Keys(NamedTuple):
    """The independent keys that are derived from the `key` argument of each public function."""

    crop: PRNGKeyArray
    mix: PRNGKeyArray
    shuffle: PRNGKeyArray


def augment(
    key: PRNGKeyArray,
    images: Shaped[Array | np.ndarray, "N H W 3"],
    objects: Objects,
    augmentation: Augmentation = PAPER_AUGMENTATION,
    crop: CropSpec | None = None,
) -> tuple[Float[Array, "N h w 3"], Objects]:
    """Randomly augments a batch of images and their objects. This function is pure.

    Args:
      key: a PRNG key.
      images: RGB, [N, H, W, 3], uint8 or float in 0..1.
      objects: the ground truth, with boxes [N, M, 4] as xyxy in 0..1.
      augmentation: the transformations to apply.
      crop: the output size and the crop's base extent. By default the output has the size of `images`.

    Returns:
      The float32 images in 0..1, and their objects in a random order. Mosaic multiplies M by 4, and mixup by 2.

    Raises:
      UserError: if `images` or `objects` has the wrong shape or dtype, or, outside `jit`, the wrong value range.
    """
    validate_images(images)
    validate_objects(objects)
    if images.ndim != 4 or objects.valid.shape[:-1] != images.shape[:1]:
        raise UserError(
            "augment requires images [N, H, W, 3] and objects.boxes [N, M, 4]; "
            f"got {images.shape} and {objects.boxes.shape}."
        )
    return _augment(key, images, objects, augmentation, crop)


@jax.jit
@with_auto_axes("images", "objects", example_rank=3)
def _augment(
    key: PRNGKeyArray, images: Array, objects: Objects, augmentation: Augmentation, crop: CropSpec | None
) -> tuple[Array, Objects]:
    if not augmentation.enabled and crop is None:
        return to_unit_range(images), objects
    augmentation = _resolve_augmentation(augmentation)
    output_shape = (crop.size, crop.size) if crop else images.shape[1:3]
    extent = crop.extent if crop else 1.0
    windows, color_samples = _sample_augmentation_params(key, len(images), augmentation, extent)

    def augment_image(
        image: Float[Array, "3 H W"], window: _CropWindow, color_sample: Float[Array, "3"]
    ) -> Float[Array, "3 h w"]:
        if augmentation.hue > 0:
            image = shift_hue(image, color_sample[2] * augmentation.hue)
        saturation = _to_scale_factor(color_sample[0], augmentation.saturation)
        exposure = _to_scale_factor(color_sample[1], augmentation.exposure)
        image = scale_saturation_and_exposure(image, saturation, exposure)
        return crop_and_resize(image - PADDING_GRAY, *window, output_shape) + PADDING_GRAY

    channels_first = to_unit_range(jnp.moveaxis(images, -1, 1))  # In this layout XLA vectorizes along rows.
    crops = jnp.moveaxis(jax.vmap(augment_image)(channels_first, windows, color_samples), 1, -1)
    pixels = _apply_mosaic_and_mixup(key, crops, augmentation)
    return pixels, augment_objects(key, objects, augmentation, extent)


def augment_objects(key: PRNGKeyArray, objects: Objects, augmentation: Augmentation, extent: float = 1.0) -> Objects:
    """Returns the objects that `augment` returns for the same `key` and `crop.extent`, without processing pixels."""
    augmentation = _resolve_augmentation(augmentation)
    batch_size = len(objects.valid)
    windows, _ = _sample_augmentation_params(key, batch_size, augmentation, extent)
    objects = jax.vmap(crop_objects, (0, 0, 0, None))(objects, *windows, augmentation.min_visible)
    objects = _apply_mosaic_and_mixup_to_objects(key, objects, augmentation)
    # Only the first object in a cell becomes a target, so shuffling lets the network train on all of them.
    order = jax.random.uniform(_split_key(key).shuffle, objects.valid.shape).argsort(-1)
    return jax.vmap(lambda objects, order: Objects(*(array[order] for array in objects)))(objects, order)


@jax.jit
def augment_feature_maps(
    key: PRNGKeyArray, feature_maps: Float[Array, "N H W C"], augmentation: Augmentation, crop: CropSpec
) -> Float[Array, "N h w C"]:
    """Applies the geometric transformations of `augment` for the same `key` to `feature_maps`, padding with 0."""
    augmentation = _resolve_augmentation(augmentation)
    windows, _ = _sample_augmentation_params(key, len(feature_maps), augmentation, crop.extent)
    channels_first = jnp.moveaxis(feature_maps, -1, 1)
    crops = jax.vmap(crop_and_resize, (0, 0, 0, None))(channels_first, *windows, (crop.size, crop.size))
    return _apply_mosaic_and_mixup(key, jnp.moveaxis(crops, 1, -1), augmentation)


def _resolve_augmentation(augmentation: Augmentation) -> Augmentation:
    return augmentation if augmentation.enabled else IDENTITY_AUGMENTATION


def _split_key(key: PRNGKeyArray) -> _Keys:
    return _Keys(*jax.random.split(key, 3))


def _sample_augmentation_params(
    key: PRNGKeyArray, batch_size: int, augmentation: Augmentation, extent: float
) -> tuple[_CropWindow, Float[Array, "N 3"]]:
    """Returns each image's crop window, and its samples in -1..1 for saturation, exposure and hue."""

    def sample_image_params(key: PRNGKeyArray) -> tuple[_CropWindow, Float[Array, "3"]]:
        samples = jax.random.uniform(key, (11,), minval=-1)
        edge_offsets, zoom_exponent, translation, flip_sample, color_sample = jnp.split(samples, (4, 5, 7, 8))
        box = jnp.array([0.0, 0.0, 1.0, 1.0]) + augmentation.jitter * edge_offsets
        size = box_size(box) * extent * augmentation.zoom**zoom_exponent
        center = box_center(box) + translation * jnp.abs(size - box_size(box)) / 2
        return _CropWindow(center_size_to_xyxy(center, size), (flip_sample[0] > 0) & augmentation.mirror), color_sample

    return jax.vmap(sample_image_params)(jax.random.split(_split_key(key).crop, batch_size))


def _to_scale_factor(sample: Float[Array, ""], max_factor: float) -> Float[Array, ""]:
    """Maps a uniform `sample` in -1..1 to Darknet's distribution: uniform in 1..`max_factor`, or its reciprocal."""
    return (1 + jnp.abs(sample) * (max_factor - 1)) ** jnp.sign(sample)


def crop_and_resize(
    image: Float[Array, "C H W"], window: Float[Array, "4"], is_flipped: Bool[Array, ""], output_shape: tuple[int, ...]
) -> Float[Array, "C h w"]:
    """Resizes the xyxy `window` of `image` to `output_shape`, (h, w), by two matmuls. Pixels outside `image` are 0."""
    channels, height, width = image.shape
    output_height, output_width = output_shape
    left, top, right, bottom = window
    start, end = jnp.where(is_flipped, right, left), jnp.where(is_flipped, left, right)
    horizontal_weights = compute_resize_weights(width, output_width, start, end)
    image = (image.reshape(-1, width) @ horizontal_weights.T).reshape(channels, height, output_width)
    vertical_weights = compute_resize_weights(height, output_height, top, bottom)
    return jnp.broadcast_to(vertical_weights, (channels, output_height, height)) @ image


def crop_objects(objects: Objects, window: Float[Array, "4"], is_flipped: Array, min_visible: float) -> Objects:
    """Maps one image's `objects` into the crop `window`, and invalidates those that are too small or mostly outside."""
    unclipped_boxes = (objects.boxes - jnp.tile(window[:2], (1, 2))) / jnp.tile(box_size(window), (1, 2))
    boxes = unclipped_boxes.clip(0, 1)
    is_large_enough = (box_size(boxes) >= MIN_BOX_SIZE).all(-1)
    is_visible = is_large_enough & (box_area(boxes) >= min_visible * box_area(unclipped_boxes))
    left, top, right, bottom = boxes.T
    boxes = jnp.where(is_flipped, jnp.stack([1 - right, top, 1 - left, bottom], -1), boxes)
    return Objects(boxes, objects.labels, objects.valid & is_visible)


def scale_saturation_and_exposure(
    image: Float[Array, "3 H W"], saturation: Array, exposure: Array
) -> Float[Array, "3 H W"]:
    """Multiplies HSV saturation by `saturation` and HSV value by `exposure`, directly in RGB."""
    value = jnp.maximum(jnp.maximum(image[:1], image[1:2]), image[2:])
    return (exposure * (value - saturation * (value - image))).clip(0, 1)


def shift_hue(image: Float[Array, "3 H W"], shift: Array) -> Float[Array, "3 H W"]:
    """Adds `shift`, a fraction of the color wheel, to the HSV hue of an RGB `image`."""
    red, green, blue = jnp.split(image, 3)
    value = image.max(0, keepdims=True)
    chroma = value - image.min(0, keepdims=True)
    hue_times_chroma = jnp.where(
        value == red, green - blue, jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = hue_times_chroma / jnp.where(chroma > 0, chroma, 1)  # In sixths of the color wheel.
    phase = (jnp.array([5.0, 3.0, 1.0])[:, None, None] + hue + 6 * shift) % 6
    return value - chroma * jnp.minimum(phase, 4 - phase).clip(0, 1)


def _sample_mix_masks(
    key: PRNGKeyArray, batch_size: int, augmentation: Augmentation
) -> tuple[Bool[Array, " N"], Bool[Array, " N"]]:
    """Returns the masks of the images that get mosaic and mixup."""
    mix_key = _split_key(key).mix
    is_mixup = jax.random.bernoulli(jax.random.fold_in(mix_key, 1), float(augmentation.blend), (batch_size,))
    is_mosaic = jax.random.bernoulli(mix_key, float(augmentation.mosaic), (batch_size,))
    return is_mosaic, is_mixup


def _apply_mosaic_and_mixup(
    key: PRNGKeyArray, images: Float[Array, "N H W C"], augmentation: Augmentation
) -> Float[Array, "N H W C"]:
    """Mosaic tiles an image with the next three of the batch. Mixup then averages it with the previous one."""
    batch_size, height, width, channels = images.shape
    is_mosaic, is_mixup = (mask[:, None, None, None] for mask in _sample_mix_masks(key, batch_size, augmentation))
    if augmentation.mosaic > 0:
        half_size = jax.image.resize(images, (batch_size, height // 2, width // 2, channels), "linear")
        tiles = [jnp.roll(half_size, -tile_index, 0) for tile_index in range(4)]
        mosaics = jnp.concatenate([jnp.concatenate(tiles[:2], 2), jnp.concatenate(tiles[2:], 2)], 1)
        mosaics = jnp.pad(mosaics, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "edge")
        images = jnp.where(is_mosaic, mosaics, images)
    if augmentation.blend > 0:
        images = jnp.where(is_mixup, (images + jnp.roll(images, 1, 0)) / 2, images)
    return images


def _apply_mosaic_and_mixup_to_objects(key: PRNGKeyArray, objects: Objects, augmentation: Augmentation) -> Objects:
    """Returns the objects of the images that `_apply_mosaic_and_mixup` returns for the same `key`."""
    is_mosaic, is_mixup = (mask[:, None] for mask in _sample_mix_masks(key, len(objects.valid), augmentation))

    def get_tile_objects(tile_index: int) -> Objects:
        boxes, labels, valid = _roll_batch(objects, -tile_index)
        row, column = divmod(tile_index, 2)
        tile_boxes = (boxes + jnp.array([[[column, row, column, row]]])) / 2
        # An image without mosaic keeps its own objects, which are those of tile 0, at their original scale.
        boxes = jnp.where(is_mosaic[..., None], tile_boxes, boxes)
        return Objects(boxes, labels, valid & (is_mosaic | (tile_index == 0)))

    if augmentation.mosaic > 0:
        objects = _concatenate_objects(*map(get_tile_objects, range(4)))
    if augmentation.blend > 0:
        previous = _roll_batch(objects, 1)
        objects = _concatenate_objects(objects, previous._replace(valid=previous.valid & is_mixup))
    return objects


def _roll_batch(objects: Objects, shift: int) -> Objects:
    return Objects(*(jnp.roll(array, shift, 0) for array in objects))


def _concatenate_objects(*parts: Objects) -> Objects:
    return Objects(*(jnp.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))
