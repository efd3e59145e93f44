"""Provides detectors with tied dense heads, custom trunks and shallow trunks for tests."""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from yolo_jax.models.transformer import Block
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.weights import hub


class CustomTrunk(nn.Module):
    """Has the common Linen layers: plain and depthwise convolutions, batch norm, and both kinds of pooling."""

    channels: int = 8
    stride: int = 2

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(self.channels, (3, 3), strides=self.stride)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        x = nn.gelu(nn.Conv(self.channels, (3, 3), feature_group_count=self.channels)(x))
        return nn.avg_pool(x, (3, 3), strides=(2, 2), padding="SAME")


def create_custom_detector(trunk, head="dense_tiny"):
    """Returns a detector of 32 x 32 images on `trunk`, with random values in every floating-point array."""
    network = yj.Network(trunk, yj.Head(head, width=0.02, grid=yj.Grid(3, 2, 2)))
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    rng = np.random.default_rng(0)

    def create_array(leaf):
        if leaf.ndim > 1:
            return rng.normal(0, 0.5 / np.prod(leaf.shape[:-1]) ** 0.5, leaf.shape).astype(leaf.dtype)
        return rng.uniform(0.3, 0.7, leaf.shape).astype(leaf.dtype)

    return yj.Detector(jax.tree.map(create_array, shapes), network, 32, ("cat", "dog"))


def create_tied_detector(**options):
    """Returns a "dense_tied" detector with a 3 x 3 grid. Its 82 hidden units leave one that belongs to no cell."""
    return create_tiny_detector(head="dense_tied", size=96, width=0.125, **options)


def patch_shallow_trunks(monkeypatch):
    """Reduces each trunk stage of DINOv2, ResNet-18 and VGG-16 to one block, because compile time grows with depth.

    DINOv2 keeps its feature shapes, and loads the first four blocks of the Hub's file. JAX caches traces by the
    trunk's name, so a test module must not use one trunk both with and without this fixture.
    """

    def replace_stages(kind, stages):
        monkeypatch.setitem(TRUNKS, kind, dataclasses.replace(TRUNKS[kind], stages=stages))

    for kind, output_blocks in {"dinov2_small": (3, 4), "dinov2_small_fine": (1, 2, 3, 4)}.items():
        embedding, readout = TRUNKS[kind].stages[0][0], TRUNKS[kind].stages[-1][-1]
        blocks = [Block(is_output=number in output_blocks) for number in range(1, 5)]
        replace_stages(kind, [[embedding, blocks[0]], [blocks[1]], [blocks[2]], [blocks[3], readout]])
    stem, *residual_stages = TRUNKS["resnet18"].stages
    replace_stages("resnet18", [stem, *(stage[:1] for stage in residual_stages)])
    replace_stages("vgg16", [stage[-2:] for stage in TRUNKS["vgg16"].stages])
    unused_pattern = rf"{hub.UNUSED_ARRAY_PATTERN.pattern}|encoder\.layer\.([4-9]|1[01])\..*"
    monkeypatch.setattr(hub, "UNUSED_ARRAY_PATTERN", re.compile(unused_pattern))


def assert_models_equal(actual, expected):
    """Asserts that two models have the same static fields and bitwise identical arrays."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)
