"""Hypothesis strategies for six boxes that may be empty, inverted, on cell edges or outside the image."""

import numpy as np
from hypothesis import strategies as st

# Multiples of 1/16 are exact in float32, so they coincide with cell edges and with each other.
COORDINATES = st.integers(-4, 20).map(lambda numerator: numerator / 16)
BOXES = st.lists(st.tuples(*[COORDINATES] * 4), min_size=6, max_size=6).map(np.float32)
VALID_MASKS = st.lists(st.booleans(), min_size=6, max_size=6).map(np.array)
SEEDS = st.integers(0, 10**6)
