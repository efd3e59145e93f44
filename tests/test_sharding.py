"""The pure functions and `yj.Network` on device meshes. Compiled results are compared with those of one device."""

import contextlib
import functools
import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import yolo_jax as yj
from tests.support.assertions import assert_trees_close
from tests.support.factories import create_tiny_detector
from yolo_jax.models import prepare
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.ops.fast import dense

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
# The axis types of a mesh of 4 devices, and the batch's partition spec. "shard_map" also wraps the function.
LAYOUTS = {
    "explicit": ((EXPLICIT,), P("a")),
    "auto": ((AUTO,), P("a")),
    "shard_map": ((EXPLICIT,), P("a")),
    "explicit_2d": ((EXPLICIT, EXPLICIT), P(("a", "b"))),
    "auto_2d": ((AUTO, AUTO), P("b")),
    "mixed_2d": ((EXPLICIT, AUTO), P("a")),
    "shard_map_2d": ((AUTO, AUTO), P("b")),
}
# Compilation is slow, so each function is compiled for these layouts, and only traced for the others.
COMPILED_LAYOUTS = {
    "predict": ["explicit"],
    "predict_prepared": ["auto", "shard_map_2d"],
    "forward": [],
    "features": ["explicit_2d"],
    "decode": list(LAYOUTS),
    "nms": ["auto_2d", "shard_map"],
    "grid_targets": [],
    "yolo_loss": ["mixed_2d"],
    "augment": ["explicit"],
    "network_apply": ["auto_2d"],
}
ARCHITECTURES = [
    ("demo", "dense_tied", 64, "bfloat16"),
    ("resnet18", "local", 32, "float32"),
    ("dinov2_small", "conv_fine", 28, "int8"),
]

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
GRID = yj.Grid(2, 2, 4)
IMAGES = RNG.integers(0, 256, (8, 12, 20, 3), np.uint8)
INPUTS = RNG.uniform(-1, 1, (8, 16, 16, 3)).astype(np.float32)
OUTPUT = RNG.random((8, *GRID.shape), np.float32)
BOXES = np.sort(RNG.random((8, 6, 2, 2), np.float32), axis=2).reshape(8, 6, 4)
SCORES = RNG.random((8, 6, 4), np.float32)
OBJECTS = yj.Objects(BOXES, RNG.integers(0, 4, (8, 6)), RNG.random((8, 6)) < 0.8)


class CustomTrunk(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (4, 4), strides=4)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


@pytest.fixture(scope="module", autouse=True)
def enable_fast_paths():
    """Lowers the size thresholds, so that tiny networks use the per-image loop and transposed matrices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "MIN_PER_IMAGE_INPUT_SIZE", 0)
        patch.setattr(prepare, "MAX_PER_IMAGE_STAGES", 2)
        patch.setattr(dense, "LARGE_MATRIX_SIZE", 100)
        yield


def compute_loss_and_gradient(_, output, objects):
    def compute_total(output):
        loss = yj.yolo_loss(output, objects, GRID, yj.LossRule(radius=1.5))
        return loss.total.sum(), loss

    return jax.grad(compute_total, has_aux=True)(output)


def compute_network_gradient(network, variables, key, x, objects):
    def compute_loss(params):
        output, updates = network.apply(
            variables | {"params": params}, x, train=True, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return yj.yolo_loss(output, objects, GRID).total.mean(), updates

    return jax.grad(compute_loss, has_aux=True)(variables["params"])


@functools.cache
def get_case(name):
    """Returns a function, its first argument, which is replicated, and its other arguments, which are batches."""
    detector = create_tiny_detector(size=16, width=0.125, grid=GRID)
    if name == "predict_prepared":
        return yj.predict, yj.prepare(detector), IMAGES
    augmentation = yj.Augmentation(mosaic=0.5, blend=0.5)
    return {
        "predict": (yj.predict, detector, IMAGES),
        "forward": (yj.forward, detector, IMAGES),
        "features": (yj.features, detector, IMAGES),
        "decode": (lambda grid, output: yj.decode(output, grid), GRID, OUTPUT),
        "nms": (lambda threshold, boxes, scores: yj.nms(boxes, scores, threshold, 0.5, 5), 0.7, BOXES, SCORES),
        "grid_targets": (lambda grid, objects: yj.grid_targets(objects, grid), GRID, OBJECTS),
        "yolo_loss": (compute_loss_and_gradient, None, OUTPUT, OBJECTS),
        "augment": (functools.partial(yj.augment, augmentation=augmentation), KEY, IMAGES, OBJECTS),
        "network_apply": (detector.network.apply, detector.variables, INPUTS),
    }[name]


@functools.cache
def compute_expected(name):
    function, replicated, *batches = get_case(name)
    return jax.jit(function)(replicated, *batches)


def create_sharding(layout, spec=None):
    axis_types, batch_spec = LAYOUTS[layout]
    mesh_shape = (4,) if len(axis_types) == 1 else (2, 2)
    mesh = jax.make_mesh(mesh_shape, ("a", "b")[: len(axis_types)], axis_types=axis_types)
    return NamedSharding(mesh, batch_spec if spec is None else spec)


def shard_call(layout, function, replicated, *batches):
    """Returns the jitted function for `layout`, and its arguments on the mesh."""
    sharding = create_sharding(layout)
    if layout.startswith("shard_map"):
        in_specs = (P(), *[sharding.spec] * len(batches))
        function = jax.shard_map(function, mesh=sharding.mesh, in_specs=in_specs, out_specs=sharding.spec)
    replicated = jax.device_put(replicated, create_sharding(layout, P()))
    return jax.jit(function), (replicated, *jax.device_put(batches, sharding))


def assert_sharded_like(tree, sharding):
    for array in jax.tree.leaves(tree):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)


def assert_no_gather(compiled):
    assert not re.findall(r"\S+ (?:all-gather|all-to-all)\S*\(", compiled.as_text())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", COMPILED_LAYOUTS)
def test_function_accepts_sharded_batch(name, layout):
    sharding = create_sharding(layout)
    function, args = shard_call(layout, *get_case(name))
    with jax.set_mesh(sharding.mesh) if layout.endswith("2d") else contextlib.nullcontext():
        traced = function.trace(*args)
        explicit_spec = sharding.spec[0] if sharding.mesh.explicit_axes else None
        assert {(aval.shape[0], aval.sharding.spec[0]) for aval in traced.jaxpr.out_avals} == {(8, explicit_spec)}
        if layout not in COMPILED_LAYOUTS[name]:
            return
        compiled = traced.lower().compile()
        actual = compiled(*args)
    assert_trees_close(actual, compute_expected(name))
    assert_sharded_like(actual, sharding)
    assert_no_gather(compiled)


@pytest.mark.parametrize(("trunk", "head", "size", "dtype"), ARCHITECTURES)
def test_forward_accepts_sharded_batch_for_each_layer_type(trunk, head, size, dtype, shallow_trunks):
    detector = create_tiny_detector(trunk, head, size, width=1 / 32, grid=GRID)
    shapes = jax.eval_shape(functools.partial(yj.prepare, dtype=dtype), detector)
    prepared = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for layout in ("explicit", "shard_map"):
        function, args = shard_call(layout, yj.forward, prepared, IMAGES)
        assert function.eval_shape(*args).sharding.spec[0] == "a"


def test_architecture_cases_cover_each_layer_type():
    def get_layer_types(trunks, heads):
        stages = [stage for trunk in trunks for stage in TRUNKS[trunk].stages] + [HEADS[head] for head in heads]
        return {type(layer) for stage in stages for layer in stage}

    trunks, heads, _, _ = zip(*ARCHITECTURES, strict=True)
    assert get_layer_types(trunks, heads) == get_layer_types(TRUNKS, HEADS)


def test_predict_accepts_sharded_images_without_jit():
    _, detector, images = get_case("predict")
    sharding = create_sharding("explicit")
    actual = yj.predict(detector, jax.device_put(images, sharding))
    assert_trees_close(actual, compute_expected("predict"))
    assert_sharded_like(actual, sharding)


def test_features_gathers_no_images_with_in_shardings():
    """With `in_shardings`, the traced images have no mesh in their type."""
    _, detector, images = get_case("features")
    in_shardings = create_sharding("auto", P()), create_sharding("auto")
    assert_no_gather(jax.jit(yj.features, in_shardings=in_shardings).lower(detector, images).compile())


def test_features_gathers_no_images_with_two_sharded_batch_dimensions():
    _, detector, _ = get_case("features")
    order = np.random.default_rng(0).integers(0, 8, (4, 8))
    sharding = create_sharding("explicit_2d", P("a", "b"))
    images = jax.device_put(IMAGES[order], sharding)
    compiled = jax.jit(yj.features).lower(detector, images).compile()
    actual = compiled(detector, images)
    assert_trees_close(actual, np.asarray(compute_expected("features"))[order])
    assert_sharded_like(actual, sharding)
    assert_no_gather(compiled)


def test_per_image_loop_is_kept_inside_shard_map():
    function, args = shard_call("shard_map", *get_case("features"))
    assert re.search(r"length=2\b", str(function.trace(*args).jaxpr))


def test_network_init_and_gradient_match_one_device():
    """Dropout masks and batch statistics are those of the whole batch, also in a custom trunk."""
    network = yj.Network(CustomTrunk(), yj.Head("dense_tiny", width=0.004, grid=GRID))

    def compute_results(key, x, objects):
        variables = network.init(key, x)
        return variables, compute_network_gradient(network, variables, key, x, objects)

    function, args = shard_call("explicit", compute_results, KEY, INPUTS, OBJECTS)
    actual = function(*args)
    assert_trees_close(actual, jax.jit(compute_results)(KEY, INPUTS, OBJECTS))
    assert_sharded_like(actual, create_sharding("explicit", P()))


def test_network_gradient_traces_inside_shard_map():
    """The custom JVP rules of Winograd, pooling and bfloat16 matmuls pass the varying-axes checks."""
    detector = create_tiny_detector(size=64, width=0.5, grid=GRID)
    sharding = create_sharding("shard_map")

    @jax.shard_map(mesh=sharding.mesh, in_specs=(P(), P("a"), P("a")), out_specs=P())
    def compute_gradient(variables, x, objects):
        return compute_network_gradient(detector.network, variables, KEY, x, objects)[0]

    batches = jax.device_put((np.zeros((8, 64, 64, 3), "bfloat16"), OBJECTS), sharding)
    gradient = jax.eval_shape(compute_gradient, detector.variables, *batches)
    assert jax.tree.map(np.shape, gradient) == jax.tree.map(np.shape, detector.variables["params"])
