"""The run directory: its checkpoints, metrics and lock, on a local disk or in a bucket."""
