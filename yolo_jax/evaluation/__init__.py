"""Matching, average precision and error analysis in NumPy, and `evaluate`, which runs a detector and computes them."""
