"""Class outputs that a head computes but does not report.

A softmax over a subset of a trained detector's classes would assign every other object to one of them: each person
would become a dog or a cat. The other classes therefore stay in the softmax, and their probability lowers the
confidence, so that every remaining class keeps its score.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.grid import Grid


def merge_background_classes(output: Float[Array, "*cell extended"], grid: Grid) -> Float[Array, "*cell depth"]:
    """Removes the class logits after the first `grid.classes`, without changing the scores of the other classes.

    Args:
      output: each cell's values in the layout of the logistic `grid`, followed by the background class logits.
      grid: the layout of the result.
    """
    class_logits, background_logits = output[..., 5 * grid.boxes : grid.depth], output[..., grid.depth :]
    foreground_logit = _compute_logsumexp(class_logits) - _compute_logsumexp(background_logits)
    columns = []
    for start in range(0, 5 * grid.boxes, 5):
        confidence_logit = output[..., start + 4 : start + 5]
        # logit(sigmoid(a) * sigmoid(b)) = -log(exp(-a) + exp(-b) + exp(-a - b)).
        terms = jnp.concatenate([confidence_logit, foreground_logit, confidence_logit + foreground_logit], -1)
        columns += [output[..., start : start + 4], -_compute_logsumexp(-terms)]
    return jnp.concatenate([*columns, class_logits], -1)


def _compute_logsumexp(logits: Float[Array, "*cell n"]) -> Float[Array, "*cell 1"]:
    """`jax.nn.logsumexp` also handles infinities, with primitives that the ONNX exporter does not translate."""
    maximum = logits.max(-1, keepdims=True)
    return maximum + jnp.log(jnp.exp(logits - maximum).sum(-1, keepdims=True))
