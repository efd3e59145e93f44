"""Sends the metrics of a training run to another experiment tracker, through a callback.

    python examples/log_to_tracker.py [--config=demo] [--workdir=runs/tracked] [--database=runs/metrics.db]

`yj.train` calls each callback as (step, metrics) for every row of its log. The tracker here is a SQLite database, which
needs no account. With Weights & Biases or MLflow, the callback would be:

    lambda step, metrics: wandb.log(metrics, step=step)
    lambda step, metrics: mlflow.log_metrics(metrics, step=step)
"""

import argparse
import contextlib
import sqlite3
from pathlib import Path

import yolo_jax as yj


def train_with_tracker(config_name: str, workdir: str, database_path: Path) -> None:
    """Trains, or resumes the run in `workdir`, and stores every metric in the table `metrics`."""
    database_path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(database_path, autocommit=True)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS metrics (run, step, name, value, PRIMARY KEY (run, step, name))")

        def log_metrics(step: int, metrics: dict[str, float]) -> None:
            rows = [(workdir, step, name, value) for name, value in metrics.items()]
            # REPLACE, because a resumed run repeats the steps since its last checkpoint.
            database.executemany("REPLACE INTO metrics VALUES (?, ?, ?, ?)", rows)
            print(f"step {step}: stored {len(rows)} metrics in {database_path}")

        yj.train(yj.get_config(config_name), workdir, callbacks=[log_metrics])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="demo", help="a packaged config's name, or a config file")
    parser.add_argument("--workdir", default="runs/tracked")
    parser.add_argument("--database", type=Path, default="runs/metrics.db")
    flags = parser.parse_args()
    train_with_tracker(flags.config, flags.workdir, flags.database)
