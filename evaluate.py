"""The same as `yolo-jax evaluate`. Try --help."""

import sys

from yolo_jax.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
