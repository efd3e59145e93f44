"""Pure JAX functions: box geometry, the output grid, the loss, NMS, augmentation and convolutions."""
