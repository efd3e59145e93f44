"""The `check` command."""

import argparse
import json
import logging

from yolo_jax.data.check import check_dataset
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.errors import UserError
from yolo_jax.ops.augment import Augmentation
from yolo_jax.reports.dataset_check import draw_sample_sheet, format_summary
from yolo_jax.reports.image_files import UniquePathAllocator, save_image
from yolo_jax.reports.output_signatures import DATASET_CHECK_PATTERN
from yolo_jax.runtime.overwrite_guard import validate_file_path, validate_outputs
from yolo_jax.runtime.storage import write_text
from yolo_jax.training.config import load_config

logger = logging.getLogger(__name__)


def run(flags: argparse.Namespace) -> None:
    """Audits `flags.data`, logs the summary, and writes the JSON file and the sample sheet.

    Raises:
      UserError: if a flag is invalid, or, after all output is written, if the dataset has a fatal problem.
    """
    augmentation = Augmentation(**load_config(flags.config).augment)
    index = read_dataset_index(flags.data)
    validate_file_path(flags.sheet)
    sheet_path = UniquePathAllocator(flags.sheet.parent, []).allocate_path(flags.sheet.stem, flags.sheet.suffix)
    # The allocator returns an existing path only if it holds an earlier sheet.
    validate_outputs([(flags.json, DATASET_CHECK_PATTERN), (sheet_path, lambda _: True)], index.label_files)

    summary = check_dataset(index)
    for line in format_summary(summary):
        logger.info(line)
    if flags.json:
        write_text(flags.json, json.dumps(summary.to_dict(), indent=2) + "\n")
    nonempty_splits = [split for split in summary.audited_splits if len(split)]
    if nonempty_splits:
        save_image(draw_sample_sheet(nonempty_splits[0], augmentation), sheet_path)
        logger.info(f"Labeled and augmented samples are in {sheet_path}")
    if any(problem["fatal"] for problem in summary.problems):
        raise UserError("Training would stop at the errors above. Fix or remove those files.")
