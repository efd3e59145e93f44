"""The same as `yolo-jax train`. Try --help."""

import sys

from yolo_jax.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
