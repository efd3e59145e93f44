"""The `train` and `pretrain` commands."""

import argparse
from pathlib import Path

from yolo_jax.errors import UserError
from yolo_jax.runtime import distributed
from yolo_jax.training.config import load_config


def run(flags: argparse.Namespace) -> None:
    """Loads the config with its overrides, and trains."""
    data_override = {} if flags.data is None else {"data": flags.data}
    config = load_config(flags.config, flags.overrides | data_override)
    if flags.command == "pretrain" and config.task == "detect":
        raise UserError(
            f"{flags.config} trains a detector. To pretrain a trunk, use --config=classify or --config=distil."
        )
    # Imported only now, so that an error in the config is reported before the slow import of Orbax.
    from yolo_jax.training.train import run_training

    distributed.initialize_distributed(flags.coordinator, flags.processes, flags.process_id)
    config_path = Path(flags.config)
    default_workdir = config_path.parent if config_path.suffix == ".json" else Path("runs") / config_path.stem
    run_training(config, flags.workdir or default_workdir, flags.started)
