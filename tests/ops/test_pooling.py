import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.support.assertions import assert_trees_close
from yolo_jax.models.layers import LayerConfig, Pool


@pytest.mark.parametrize("shape", [(2, 8, 6, 3), (1, 7, 9, 2)])
@pytest.mark.parametrize("size", [2, 3])
def test_pool_and_gradient_match_xla(shape, size):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    if size == 2:
        x = x.round()  # Creates ties, in which the first maximum gets the gradient, as in Darknet.

    @jax.jit
    def compute_results(x):
        actual = jax.value_and_grad(lambda x: (Pool(size)(x, LayerConfig()) ** 3).sum())(x)
        padding = [(size - 2, size - 2)] * 2
        expected = jax.value_and_grad(lambda x: (nn.max_pool(x, (size, size), (2, 2), padding) ** 3).sum())(x)
        return actual, expected

    assert_trees_close(*compute_results(x), atol=0, rtol=1e-5)
