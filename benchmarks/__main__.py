"""Runs the CPU benchmarks, and writes their tables into docs/speed.md."""

import argparse
import importlib
import re
import tempfile
from pathlib import Path

from benchmarks.cpu.context import Context
from benchmarks.tables import describe_machine, print_table
from benchmarks.timing import run_in_subprocess
from yolo_jax.runtime.huge_pages import enable_huge_pages

PAGE_PATH = Path(__file__).parents[1] / "docs" / "speed.md"
LIBRARY_SECTIONS = (
    "prediction", "bundled_models", "exports", "training", "training_startup", "loss_and_nms", "fast_paths", "networks",
)  # fmt: skip
# These run with huge pages, as the commands do. That setting persists, so they come last.
COMMAND_SECTIONS = ("predict_command", "latency", "scaling", "input_pipeline")
SECTIONS = LIBRARY_SECTIONS + COMMAND_SECTIONS


def replace_table(page: str, section_name: str, table: str) -> str:
    """Returns `page` with `table` between the markers <!-- section_name --> and <!-- /section_name -->."""
    before, _, after = re.split(f"<!-- /?{section_name} -->", page)
    return f"{before}<!-- {section_name} -->\n{table}\n<!-- /{section_name} -->{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path, help="the VOC2007 directory of a VOCdevkit")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    parser.add_argument("--print", action="store_true", help="print the tables without updating docs/speed.md")
    parser.add_argument("--dry-run", action="store_true", help="check the code on small cases; implies --print")
    flags = parser.parse_args()

    for section_name in SECTIONS:
        if section_name not in flags.only:
            continue
        if section_name in COMMAND_SECTIONS:
            enable_huge_pages()
        section = importlib.import_module(f"benchmarks.cpu.{section_name}")
        with tempfile.TemporaryDirectory() as work_directory:
            context = Context(flags.voc, Path(work_directory), flags.dry_run)
            table = run_in_subprocess(print_table, section.generate_rows, context)
        machine = describe_machine(*section.PACKAGES)
        print(f"\n{machine}\n", flush=True)
        if not flags.print and not flags.dry_run:
            page = replace_table(PAGE_PATH.read_text(encoding="utf-8"), section_name, f"{table}\n\n{machine}")
            PAGE_PATH.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
