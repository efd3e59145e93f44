import jax
import numpy as np
import pytest
from PIL import Image

from tests.support import reference_ops
from yolo_jax.data.images import resize_on_host
from yolo_jax.ops.fast.image_resize import resize_batch
from yolo_jax.ops.resize import resize_images

jit_resize_images = jax.jit(resize_images, static_argnums=(1, 2))


def resize_with_jax(images):
    return jax.image.resize(images, (len(images), 12, 12, 3), "linear", antialias=True)


@pytest.mark.parametrize("shape", [(1, 1), (12, 5), (6, 24), (13, 11), (36, 100), (257, 3)])
def test_resize_batch_matches_jax_image_resize(shape):
    images = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    actual = jax.jit(resize_batch, static_argnums=(1, 2))(images, 12, "antialiased")
    np.testing.assert_allclose(actual, resize_with_jax(images / np.float32(255)), atol=1e-5)


def test_resize_batch_gradient_matches_jax_image_resize():
    images = np.random.default_rng(0).random((2, 31, 7, 3), np.float32)
    actual = jax.jit(jax.grad(lambda x: (resize_batch(x, 12, "antialiased") ** 2).sum()))(images)
    expected = jax.jit(jax.grad(lambda x: (resize_with_jax(x) ** 2).sum()))(images)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 23), (1, 1), (40, 9)])
def test_darknet_resize_matches_reference(shape):
    image = np.random.default_rng(0).random((*shape, 3), np.float32)
    np.testing.assert_allclose(
        jit_resize_images(image, 9, "darknet"), reference_ops.darknet_resize(image, 9), atol=1e-6
    )


@pytest.mark.parametrize("method", ["antialiased", "darknet"])
@pytest.mark.parametrize("size", [24, 100])
def test_resize_on_host_matches_device(method, size):
    image = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    actual = resize_on_host(Image.fromarray(image), size, method)
    if actual.dtype == np.uint8:
        actual = actual / 255
    np.testing.assert_allclose(actual, jit_resize_images(image / np.float32(255), size, method), atol=1.1 / 255)
