"""Writes detectors for other runtimes: ONNX and `jax.export`."""
