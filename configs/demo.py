"""Trains a small network with the paper's grid and loss on synthetic scenes. It needs no download.

python train.py --config=configs/demo.py
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "demo"
    config.input_size = 112
    config.network.trunk = "demo"
    config.network.head = "conv"
    config.network.head_width = 0.5
    config.network.dropout = 0.0
    config.augment.jitter = 0.1
    config.optimizer.update(name="adamw", learning_rate=4e-3, schedule="cosine", warmup_steps=50, weight_decay=0.05)
    config.batch_size = 32
    config.steps = 600
    config.log_every = 50
    config.evaluations = 3
    config.checkpoint_every_seconds = 30.0
    return config
