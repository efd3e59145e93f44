"""Muon's Newton-Schulz orthogonalization: fewer FLOPs on a CPU, and batched bfloat16 matmuls on an accelerator.

In the context of a mesh, the work is divided among its devices. Each `x` below is then a shard of a matrix's rows.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from yolo_jax.ops.fast.sharded_matrices import SINGLE_DEVICE, DeviceGroup, map_sharded_matrices
from yolo_jax.ops.matmul import mixed_precision_einsum

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Of the quintic iteration of Jordan et al. 2024, as in optax.
ITERATION_COUNT = 5

Matrices = dict[str, Float[Array, "_rows _columns"]]


def orthogonalize(matrices: Matrices) -> Matrices:
    """Approximately orthogonalizes each of `matrices`, which have Frobenius norm 1, as `optax.contrib.muon` does."""
    wide_names = {name for name, x in matrices.items() if x.shape[0] < x.shape[1]}

    def transpose_wide(matrices: Matrices) -> Matrices:
        return {name: x.T if name in wide_names else x for name, x in matrices.items()}

    tall_matrices = transpose_wide(matrices)
    orthogonal_matrices = jax.lax.platform_dependent(
        cpu=lambda: _orthogonalize_on_cpu(tall_matrices), default=lambda: orthogonalize_stacked(tall_matrices)
    )
    return transpose_wide(orthogonal_matrices)


def orthogonalize_stacked(matrices: Matrices) -> Matrices:
    """Orthogonalizes tall `matrices` in bfloat16, as Muon's authors do, with one batched matmul per distinct shape."""
    return _map_stacks(_iterate_directly, matrices, jnp.bfloat16)


def _orthogonalize_on_cpu(matrices: Matrices) -> Matrices:
    if jax.sharding.get_abstract_mesh().size > 1:
        return _map_stacks(_iterate_via_gram, matrices, jnp.float32)
    return {name: _iterate_via_gram(x, SINGLE_DEVICE) for name, x in matrices.items()}  # Stacking would only copy.


def _map_stacks(iterate: Callable[[Array, DeviceGroup], Array], matrices: Matrices, dtype: DTypeLike) -> Matrices:
    names_by_shape = collections.defaultdict(list)
    for name, matrix in matrices.items():
        names_by_shape[matrix.shape].append(name)
    results: Matrices = {}
    for names in names_by_shape.values():
        stack = jnp.stack([matrices[name] for name in names], dtype=dtype)
        stack = map_sharded_matrices(iterate, stack, jax.sharding.get_abstract_mesh())
        results |= dict(zip(names, stack.astype(jnp.float32), strict=True))
    return results


def _iterate_directly(x: Float[Array, "*stack rows n"], group: DeviceGroup) -> Float[Array, "*stack rows n"]:
    for _ in range(ITERATION_COUNT):
        x = x @ _evaluate_polynomial(group.sum(x.mT @ x), group)
    return x


def _iterate_via_gram(x: Float[Array, "*stack rows n"], group: DeviceGroup) -> Float[Array, "*stack rows n"]:
    """Iterates on the small Gram matrix only. This takes a third of the FLOPs for a 3 x 3 kernel, but needs float32.

    Each iteration multiplies x by a polynomial of its Gram matrix. These factors commute, so x is multiplied only
    once, by their product.
    """

    def multiply(lhs: Array, rhs: Array) -> Array:
        return group.gather_rows(_matmul(group.take_rows(lhs), rhs))

    gram = group.sum(_matmul(x.mT, x))
    factor_product = None
    for _ in range(ITERATION_COUNT):
        factor = _evaluate_polynomial(gram, group)
        factor_product = factor if factor_product is None else multiply(factor_product, factor)
        gram = multiply(factor, multiply(gram, factor))
    assert factor_product is not None
    return _matmul(x, factor_product)


def _evaluate_polynomial(gram: Float[Array, "*stack n n"], group: DeviceGroup) -> Float[Array, "*stack n n"]:
    a, b, c = COEFFICIENTS
    identity, rows = group.take_rows(jnp.broadcast_to(jnp.eye(gram.shape[-1]), gram.shape)), group.take_rows(gram)
    return group.gather_rows((a * identity + b * rows.astype(jnp.float32) + c * _matmul(rows, gram)).astype(gram.dtype))


def _matmul(lhs: Float[Array, "*stack i k"], rhs: Float[Array, "*stack k j"]) -> Float[Array, "*stack i j"]:
    return mixed_precision_einsum("...ik,...kj->...ij", lhs, rhs)
