"""The network architectures, as lists of Flax layers."""
