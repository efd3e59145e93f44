"""Benchmarks of speed and numerical agreement. See docs/speed.md and docs/accelerators.md."""
