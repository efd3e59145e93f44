import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from tests.support import reference_ops, strategies

GRID = yj.Grid(4, 2, 6)
LOGISTIC_GRID = yj.Grid(4, 2, 6, "sides", "logistic")
DIOU_RULE = yj.LossRule(box_error="diou", score_error="cross_entropy")
VARIANTS = {
    "paper": (GRID, yj.LossRule()),
    "sides": (yj.Grid(4, 2, 6, "sides"), yj.LossRule(radius=1.5)),
    "diou": (
        yj.Grid(4, 1, 6, "sides", "logistic"),
        yj.LossRule(box_error="diou", score_error="cross_entropy", radius=1.5, core=1.2, balance=1.0),
    ),
}
TUTORIAL_BUGS = (
    "confidence_target_1", "other_predictors_ignored", "center_in_cells_size_in_image", "size_not_halved",
    "class_loss_in_empty_cells", "sqrt_of_prediction",
)  # fmt: skip

compute_loss_and_gradient = jax.jit(jax.value_and_grad(lambda *args: yj.yolo_loss(*args).total))


def create_random_case(seed):
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.random((6, 2, 2), np.float32), axis=1).reshape(6, 4)
    objects = yj.Objects(boxes, rng.integers(0, 6, 6), rng.random(6) < 0.8)
    return rng.normal(0.4, 0.3, GRID.shape).astype(np.float32), objects


def create_one_object(*box):
    return yj.Objects(np.float32([box]), np.array([1]), np.array([True]))


def assert_loss_and_gradient_are_finite(*args):
    loss, gradient = compute_loss_and_gradient(*args)
    assert np.isfinite(np.asarray(loss))
    assert np.isfinite(np.asarray(gradient)).all()


@pytest.mark.parametrize("predictor_count", [2, 3])
def test_yolo_loss_gradient_matches_darknet(darknet, predictor_count):
    case = np.load(darknet / f"loss_b{predictor_count}.npz")
    objects = yj.Objects(case["boxes"], case["labels"], case["valid"])
    grid = yj.Grid(boxes=predictor_count)
    output = reference_ops.convert_darknet_output(case["output"], predictor_count)
    expected = reference_ops.convert_darknet_output(case["gradient"], predictor_count)
    grad_fn = jax.jit(jax.grad(lambda output, objects: yj.yolo_loss(output, objects, grid).total.sum() / 2))
    np.testing.assert_allclose(grad_fn(output, objects), expected, atol=1e-5, rtol=0)


@given(strategies.SEEDS)
def test_yolo_loss_matches_reference(seed):
    output, objects = create_random_case(seed)
    expected = reference_ops.compute_loss(output, *objects, 2)
    assert float(yj.yolo_loss(output, objects, GRID).total) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bug", TUTORIAL_BUGS)
def test_yolo_loss_differs_from_reference_with_bug(bug):
    output, objects = create_random_case(0)
    actual = float(yj.yolo_loss(output, objects, GRID).total)
    assert actual == pytest.approx(reference_ops.compute_loss(output, *objects, 2), rel=1e-5)
    assert actual != pytest.approx(reference_ops.compute_loss(output, *objects, 2, bug), rel=1e-3)


@pytest.mark.parametrize(
    ("box_error", "size_term"), [("squared", 2 * (0.8 - 0.5) ** 2), ("squared_no_root", 2 * (0.64 - 0.25) ** 2)]
)
def test_yolo_loss_terms_match_worked_example(box_error, size_term):
    output = np.float32([[[0.5, 0.5, 0.5, 0.5, 0.75, 0.9, 0.9, 0.1, 0.1, 0.2, 0.25, 0.5]]])
    objects = create_one_object(0.18, 0.18, 0.82, 0.82)
    loss = yj.yolo_loss(output, objects, yj.Grid(1, 2, 2), yj.LossRule(box_error=box_error))
    terms = [0, size_term, (0.75 - 0.25**2 / 0.64**2) ** 2, 0.2**2, 0.25**2 + 0.5**2]
    np.testing.assert_allclose(loss, [*terms, np.dot(terms, [5, 5, 1, 0.5, 1])], atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("value", [0, -200, 200])
def test_yolo_loss_is_finite_for_degenerate_boxes(variant, value):
    grid, rule = VARIANTS[variant]
    boxes = np.float32([[0.5] * 4, [0.9, 0.9, 0.1, 0.1], [1, 1, 1, 1], [-3, -3, 0, 9], [np.nan] * 4, [np.inf] * 4])
    objects = yj.Objects(boxes, np.array([0, 1, 2, 0, -7, 99]), np.arange(6) < 4)
    assert_loss_and_gradient_are_finite(np.full(grid.shape, value, np.float32), objects, grid, rule)


@pytest.mark.parametrize("variant", VARIANTS)
@given(strategies.BOXES, strategies.VALID_MASKS, strategies.SEEDS, st.sampled_from([0, 1, 100]))
def test_yolo_loss_is_finite_for_random_boxes(variant, boxes, valid, seed, std):
    grid, rule = VARIANTS[variant]
    output = np.random.default_rng(seed).normal(0, std, grid.shape).astype(np.float32)
    objects = yj.Objects(np.where(valid[:, None], boxes, np.nan), np.arange(6), valid)
    assert_loss_and_gradient_are_finite(output, objects, grid, rule)


def test_yolo_loss_accepts_zero_object_rows():
    objects = yj.Objects(np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, bool))
    assert float(yj.yolo_loss(np.ones(GRID.shape), objects, GRID).total) == 0.5 * 4 * 4 * 2


def test_yolo_loss_accepts_multiple_batch_dimensions():
    cases = [create_random_case(seed) for seed in range(6)]
    output, objects = jax.tree.map(lambda *arrays: np.stack(arrays).reshape(2, 3, *arrays[0].shape), *cases)
    expected = [yj.yolo_loss(*case, GRID).total for case in cases]
    np.testing.assert_allclose(np.ravel(yj.yolo_loss(output, objects, GRID).total), expected, rtol=1e-6)


def test_diou_and_cross_entropy_are_zero_for_perfect_output():
    output = np.zeros(LOGISTIC_GRID.shape, np.float32)
    output[..., [4, 9]] = -30
    output[1, 2, :13] = [*np.log(np.array([1, 1.5, 1, 1.5]) / 3), 12, 0, 0, 0, 0, -30, 0, 30, 0]
    loss = yj.yolo_loss(output, create_one_object(0.5, 0.125, 0.75, 0.625), LOGISTIC_GRID, DIOU_RULE)
    assert float(loss.total) == pytest.approx(0, abs=1e-4)


def test_yolo_loss_rejects_inconsistent_arguments(unchecked_shapes):
    output, objects = create_random_case(0)
    with pytest.raises(yj.UserError, match="does not fit"):
        yj.yolo_loss(output, objects, yj.Grid())
    with pytest.raises(yj.UserError, match="batch dimensions"):
        yj.yolo_loss(output[None], objects, GRID)
    with pytest.raises(yj.UserError, match="logistic"):
        yj.yolo_loss(output, objects, GRID, DIOU_RULE)
    with pytest.raises(yj.UserError, match="encoding='root'"):
        yj.yolo_loss(output, objects, LOGISTIC_GRID, yj.LossRule(box_error="squared_no_root"))
