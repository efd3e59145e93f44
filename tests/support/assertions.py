"""Assertions on pytrees of arrays."""

import jax
import numpy as np


def assert_trees_close(actual, expected, atol=1e-3, rtol=1e-7):
    """Asserts that two pytrees have the same structure, and leaves that are close when cast to float32."""
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), rtol, atol), actual, expected)
