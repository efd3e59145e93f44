"""`jax.nn.dot_product_attention` with a contiguous layout per head and an explicit precision."""

import jax
from jaxtyping import Array, Float

from yolo_jax.ops.matmul import mixed_precision_einsum


def attention(
    query: Float[Array, "N T heads D"], key: Float[Array, "N T heads D"], value: Float[Array, "N T heads D"]
) -> Float[Array, "N T heads D"]:
    """Returns scaled dot-product attention in the dtype of `value`. The softmax is computed in float32."""
    batch_size, token_count, head_count, head_size = query.shape
    # Merge batch and heads: XLA falls back to a float32 matmul if it has to remove a batch axis of size 1.
    query, key, value = (x.swapaxes(1, 2).reshape(-1, token_count, head_size) for x in (query, key, value))
    weights = apply_attention_softmax(mixed_precision_einsum("hqd,hkd->hqk", query * head_size**-0.5, key))
    y = mixed_precision_einsum("hqk,hkd->hqd", weights.astype(value.dtype), value).astype(value.dtype)
    return y.reshape(batch_size, head_count, token_count, head_size).swapaxes(1, 2)


@jax.jit
def apply_attention_softmax(logits: Float[Array, "heads T T"]) -> Float[Array, "heads T T"]:
    """Applies a softmax to the last axis. As a jitted function, it becomes one node of an ONNX export."""
    return jax.nn.softmax(logits)
