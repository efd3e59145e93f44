"""Measures numerical agreement, mAP, speed against PyTorch and per-layer time. See docs/accelerators.md."""
