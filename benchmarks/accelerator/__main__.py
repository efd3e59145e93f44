"""Runs the accelerator benchmarks, and prints their tables."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import jax

from benchmarks.accelerator import agreement, layer_profile, speed
from benchmarks.accelerator.context import AcceleratorContext
from benchmarks.cpu import input_pipeline
from benchmarks.tables import describe_machine, print_table
from benchmarks.timing import run_in_subprocess
from yolo_jax.runtime.devices import describe_devices

SECTIONS = {
    "darknet": agreement.generate_darknet_rows,
    "commands": agreement.generate_command_rows,
    "precision": agreement.generate_precision_rows,
    "speed": speed.generate_speed_rows,
    "end_to_end": speed.generate_end_to_end_rows,
    "profile": layer_profile.generate_rows,
    "input_pipeline": input_pipeline.generate_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 directory of a VOCdevkit")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--dry-run", action="store_true", help="check the code on a CPU, at small sizes")
    flags = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    # JAX runs only in subprocesses, so that this process holds no GPU memory.
    if not flags.dry_run and run_in_subprocess(jax.default_backend) == "cpu":
        sys.exit("JAX found no accelerator. To check the code on the CPU, add --dry-run.")
    print(f"{run_in_subprocess(describe_devices)}; {describe_machine('jax', 'torch')}")
    for section_name in flags.only:
        print(flush=True)
        with tempfile.TemporaryDirectory() as work_directory:
            context = AcceleratorContext(flags.voc, Path(work_directory), flags.dry_run)
            run_in_subprocess(print_table, SECTIONS[section_name], context)


if __name__ == "__main__":
    main()
