"""Matrix multiplication with an explicit precision."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def get_matmul_precision(x: Array) -> jax.lax.Precision:
    """Returns HIGHEST if `x` is float32, which accelerators would otherwise multiply in TF32 or bfloat16."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def mixed_precision_einsum(subscripts: str, lhs: Array, rhs: Array | np.ndarray) -> Array:
    """Computes an einsum that multiplies in the dtype of `lhs`, also in the backward pass.

    Args:
      subscripts: as for `jnp.einsum`, with two operands.
      lhs: the first operand, float32 or bfloat16.
      rhs: the second operand, which is cast to the dtype of `lhs`.

    Returns:
      The result in float32.
    """
    einsum = _einsum if lhs.dtype == jnp.float32 else _low_precision_einsum
    return einsum(subscripts, lhs, jnp.asarray(rhs, lhs.dtype))


def _einsum(subscripts: str, lhs: Array, rhs: Array) -> Array:
    return jnp.einsum(subscripts, lhs, rhs, precision=get_matmul_precision(lhs), preferred_element_type=jnp.float32)


_low_precision_einsum = jax.custom_jvp(_einsum, nondiff_argnums=(0,))


@_low_precision_einsum.defjvp
def _low_precision_einsum_jvp(
    subscripts: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Computes the tangent in the operands' dtype. A float32 tangent would halve the speed of the backward pass."""
    lhs, rhs = primals
    lhs_tangent, rhs_tangent = tangents
    tangent = jnp.einsum(subscripts, lhs_tangent, rhs) + jnp.einsum(subscripts, lhs, rhs_tangent)
    return _low_precision_einsum(subscripts, lhs, rhs), tangent.astype(jnp.float32)
