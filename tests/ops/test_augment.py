import colorsys

import jax
import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.ops.augment import (
    CropSpec,
    augment_feature_maps,
    crop_and_resize,
    crop_objects,
    scale_saturation_and_exposure,
    shift_hue,
)

KEY = jax.random.key(0)


def create_objects(box):
    """Returns a batch of 16 images' objects, each with the one `box`."""
    return yj.Objects(np.tile(np.float32(box), (16, 1, 1)), np.zeros((16, 1), int), np.ones((16, 1), bool))


def rasterize_boxes(boxes, height, width, margin):
    """Returns the mask of the pixels inside any of the xyxy `boxes`, each grown by `margin` pixels."""
    y, x = np.mgrid[:height, :width] + 0.5
    mask = np.zeros((height, width), bool)
    for left, top, right, bottom in boxes:
        mask |= (x > left - margin) & (x < right + margin) & (y > top - margin) & (y < bottom + margin)
    return mask


@pytest.mark.parametrize(
    ("augmentation", "height"), [(yj.Augmentation(), 96), (yj.Augmentation(zoom=1.5, hue=0.1, mosaic=0.5), 64)]
)
def test_augment_moves_boxes_with_pixels(augmentation, height):
    images = np.zeros((16, height, 96, 3), np.uint8)
    images[:, 16:48, 8:56, 0] = 255
    scale = np.array([96, height, 96, height])
    pixels, objects = jax.device_get(yj.augment(KEY, images, create_objects([8, 16, 56, 48] / scale), augmentation))
    assert pixels.shape == images.shape
    for image, boxes, valid in zip(pixels, objects.boxes * scale, objects.valid, strict=True):
        is_red = image[..., 0] - image.min(-1) > 0.2
        assert is_red[rasterize_boxes(boxes[valid], height, 96, margin=-1.5)].all()
        assert not is_red[~rasterize_boxes(boxes[valid], height, 96, margin=1.5)].any()
    assert len(np.unique(objects.boxes[objects.valid].round(3), axis=0)) >= 16


def test_augment_feature_maps_and_objects_match_pixels_with_mosaic_and_mixup():
    images = np.full((16, 96, 96, 3), 128, np.uint8)
    images[:, 32:64, 24:56] = 255
    objects = create_objects(np.array([24, 32, 56, 64]) / 96)
    augmentation = yj.Augmentation(zoom=1.3, saturation=1, exposure=1, mosaic=0.3, blend=0.4)
    crop = CropSpec(48, 0.7)
    pixels, objects = jax.device_get(yj.augment(KEY, images, objects, augmentation, crop))
    feature_maps = augment_feature_maps(KEY, images / np.float32(255) - 0.5, augmentation, crop)
    np.testing.assert_allclose(np.asarray(feature_maps) + 0.5, pixels, atol=1e-4)
    assert set(objects.valid.sum(1)) >= {1, 2, 4}
    for image, boxes, valid in zip(pixels, objects.boxes * 48, objects.valid, strict=True):
        for left, top, right, bottom in boxes[valid]:
            if min(right - left, bottom - top) > 3:
                assert image[int((top + bottom) / 2), int((left + right) / 2), 0] > 0.7


def test_augment_shuffles_object_order():
    boxes = np.full((32, 2, 4), [0.4, 0.4, 0.6, 0.6], np.float32)
    objects = yj.Objects(boxes, np.tile([0, 1], (32, 1)), np.ones((32, 2), bool))
    _, shuffled = yj.augment(KEY, np.zeros((32, 8, 8, 3), np.float32), objects)
    assert 6 < np.asarray(shuffled.labels)[:, 0].sum() < 26


@pytest.mark.parametrize(
    ("images", "box", "message"),
    [
        (np.zeros((8, 8, 3), np.uint8), [0, 0, 1, 1], r"images \[N, H, W, 3\]"),
        (np.zeros((4, 8, 8, 3), np.uint8), [0, 0, 1, 1], r"got \(4, 8, 8, 3\) and \(16, 1, 4\)"),
        (np.full((16, 8, 8, 3), 200.0), [0, 0, 1, 1], "Divide by 255"),
        (np.zeros((16, 8, 8, 3), np.uint8), [0, 0, 8, 8], "Divide pixels"),
    ],
)
def test_augment_rejects_invalid_inputs(images, box, message, unchecked_shapes):
    with pytest.raises(yj.UserError, match=message):
        yj.augment(KEY, images, create_objects(box))


def test_color_transforms_match_colorsys():
    pixels = np.random.default_rng(0).random((1, 50, 3), np.float32)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels[0]]
    expected = np.clip([colorsys.hsv_to_rgb((h + 0.07) % 1, s * 1.3, v * 0.8) for h, s, v in hsv], 0, 1)
    actual = jax.jit(lambda image: scale_saturation_and_exposure(shift_hue(image, 0.07), 1.3, 0.8))(pixels.T)
    np.testing.assert_allclose(np.asarray(actual).T[0], expected, atol=1e-5)


@pytest.mark.parametrize(("min_visible", "expected"), [(0.0, [False, True, True]), (0.3, [False, False, True])])
def test_crop_objects_drops_thin_and_mostly_hidden_boxes(min_visible, expected):
    boxes = np.float32([[0, 0, 0.502, 1], [0, 0, 0.6, 1], [0.4, 0, 1, 1]])
    objects = yj.Objects(boxes, np.arange(3), np.ones(3, bool))
    assert jax.jit(crop_objects)(objects, np.float32([0.5, 0, 1, 1]), False, min_visible).valid.tolist() == expected


@pytest.mark.parametrize("is_flipped", [False, True])
def test_crop_and_resize_matches_jax_scale_and_translate(is_flipped):
    image = np.random.default_rng(0).random((3, 20, 30), np.float32)
    window = np.float32([-0.21, 0.1, 1.13, 0.8])
    scale = np.array([16, 12]) / (window[2:] - window[:2])[::-1]
    translation = -window[1::-1] * scale
    expected = jax.jit(
        lambda: jax.image.scale_and_translate(image, (3, 16, 12), (1, 2), scale / [20, 30], translation, "linear")
    )()
    actual = jax.jit(crop_and_resize, static_argnums=3)(image, window, is_flipped, (16, 12))
    np.testing.assert_allclose(actual, np.asarray(expected)[..., :: -1 if is_flipped else 1], atol=1e-5)
