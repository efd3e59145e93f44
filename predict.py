"""The same as `yolo-jax predict`. Try --help."""

import sys

from yolo_jax.cli.main import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
