"""Ablates configs/voc_accurate.py against the paper's settings: trains on VOC 2007 train, and evaluates on val."""

import argparse
import logging
from pathlib import Path

import yolo_jax as yj
from benchmarks.tables import Rows, print_table
from yolo_jax.runtime.huge_pages import restart_with_huge_pages
from yolo_jax.training.config import defaults, flatten_config, load_config
from yolo_jax.training.run.metrics import read_log

SHORT_RUN_OVERRIDES = {
    "train_split": "train",
    "eval_split": "val",
    "epochs": 6,
    "evaluations": 1,
    "log_every": 100,
    "report": False,
}
# With this head, SGD diverges without gradient clipping.
SGD_OVERRIDES = {"optimizer.learning_rate": 5e-3, "optimizer.clip_norm": 5}
# The changes are cumulative. An option has the paper's value until its row, and voc_accurate's from there on.
CHANGES = {
    "The paper's loss, 7 x 7 grid and SGD": [],
    "Muon and a cosine schedule": [
        f"optimizer.{name}" for name in ("name", "learning_rate", "schedule", "weight_decay", "clip_norm")
    ],
    "Cross-entropy for confidence and class": ["grid.activation", "loss.score_error", "loss.no_object", "loss.classes"],
    "DIoU loss on distances to the box sides": ["grid.encoding", "loss.box_error", "loss.centre", "loss.size"],
    "One box per cell": ["grid.boxes"],
    "A 32 x 32 grid, with one positive cell per object": ["grid.size"],
    "Positive cells within a radius of 2, balanced per object": ["loss.radius", "loss.balance"],
}


def generate_rows(data: str, workdir: Path) -> Rows:
    yield "Recipe", "mAP on val"
    paper_options = dict(flatten_config(defaults().to_dict())) | SGD_OVERRIDES
    overrides = {name: paper_options[name] for option_names in CHANGES.values() for name in option_names}
    for row_number, (description, option_names) in enumerate(CHANGES.items(), 1):
        for name in option_names:
            del overrides[name]
        run_directory = workdir / str(row_number)
        yj.train(load_config("voc_accurate", SHORT_RUN_OVERRIDES | overrides | {"data": data}), run_directory)
        last_log_row = read_log(run_directory / "log.jsonl")[-1]
        yield description, f"{100 * last_log_row['map']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="VOC 2007, as for --data")
    parser.add_argument("workdir", type=Path, help="the parent directory of the runs")
    flags = parser.parse_args()
    restart_with_huge_pages()
    logging.basicConfig(format="%(message)s")  # Progress goes to stderr, and the table to stdout.
    logging.getLogger("yolo_jax").setLevel(logging.INFO)
    print_table(generate_rows, flags.data, flags.workdir)


if __name__ == "__main__":
    main()
