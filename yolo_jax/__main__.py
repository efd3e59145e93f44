"""Runs the `yolo-jax` command line as `python -m yolo_jax`."""

from yolo_jax.cli.main import main

main()
