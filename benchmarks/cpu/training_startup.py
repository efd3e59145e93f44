"""Times a short run through the command and through `yj.train`, and the start of configs/voc.py."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cpu.context import Context
from benchmarks.tables import Rows

PACKAGES = ("jax",)
DEMO_STEPS = 100
VOC_IMAGE_COUNT = 64
VOC_STEPS = 9_999  # A longer run first times each of its stages, to log an estimate.
LIBRARY_PROGRAM = """
import sys
import yolo_jax as yj
config = yj.get_config("demo")
config.steps = int(sys.argv[1])
yj.train(config, sys.argv[2])
"""


def time_python(cache_directory: Path, *arguments: object, final_text: str | None = None) -> str:
    """Returns a cell with the seconds until Python exits or, if `final_text` is given, until it prints that."""
    environment = os.environ | {"YOLO_JAX_CACHE": str(cache_directory)}
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    if final_text is None:
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return f"{time.perf_counter() - start_time:.0f}"
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        has_printed = any(final_text in line for line in process.stdout or ())
        seconds = time.perf_counter() - start_time
        process.kill()
    if not has_printed:
        raise RuntimeError(f"{' '.join(command)} exited before it printed {final_text!r}.")
    return f"{seconds:.0f}"


def generate_rows(context: Context) -> Rows:
    yield "Operation", "Seconds"
    cache_directory = context.work_directory / "training_cache"
    steps = 2 if context.dry_run else DEMO_STEPS

    def time_command(run_name: str, *flags: str, final_text: str | None = None) -> str:
        arguments = "-m", "yolo_jax", "train", f"--workdir={context.work_directory / run_name}", *flags
        return time_python(cache_directory, *arguments, final_text=final_text)

    demo_flags = "--config=demo", f"--config.steps={steps}"
    yield f"`train --config=demo`, {steps} steps, empty cache", time_command("cold", *demo_flags)
    yield "The same, warm cache", time_command("warm", *demo_flags)
    library_arguments = "-c", LIBRARY_PROGRAM, steps, context.work_directory / "library"
    yield "The same with `yj.train`, from a plain script", time_python(cache_directory, *library_arguments)
    if not context.dry_run:
        data_flags = f"--data={context.voc_directory}", f"--config.train_split=trainval[:{VOC_IMAGE_COUNT}]"
        voc_flags = "--config=voc", *data_flags, "--config.eval_split=", f"--config.steps={VOC_STEPS}"
        description = f"`train --config=voc` on {VOC_IMAGE_COUNT} images, empty cache, to the end of the first step"
        yield description, time_command("voc", *voc_flags, final_text="first step")
