"""Training. Start at `run_training` in train.py: it resolves a config, builds a task and runs the one loop."""
