"""Implements the benchmark workloads in PyTorch, OpenVINO and ONNX Runtime.

Import the PyTorch modules inside the function that needs them. At module level, they would also be loaded into the
subprocess that times yolo_jax, and would add to its peak memory.
"""
