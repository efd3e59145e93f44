"""Trains the default detector: a convolutional head on cached features of a frozen DINOv2-S. A CPU is enough.

    python train.py --config=configs/voc_accurate.py

It is not the paper's network. See docs/model_card.md.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "voc/2007"
    config.train_split = "train+val"
    config.eval_split = ""
    config.use_difficult = True
    config.start = "hub"
    config.freeze = "all"
    config.cached_views = 3
    config.network.update(trunk="dinov2_small", head="conv", dropout=0.05)
    config.grid.size = 32
    config.grid.update(boxes=1, encoding="sides", activation="logistic")
    config.loss.update(box_error="diou", score_error="cross_entropy", radius=2.0, balance=0.5)
    config.loss.update(centre=12.0, size=12.0, no_object=1.0, classes=2.0)
    config.augment.update(jitter=0.12, zoom=1.35, saturation=1.3, exposure=1.3, mosaic=0.25, min_visible=0.3)
    config.optimizer.update(name="muon", learning_rate=4e-3, schedule="cosine", warmup_steps=100, weight_decay=0.1)
    config.optimizer.momentum = 0.95
    config.batch_size = 16
    config.epochs = 10.0
    config.log_every = 50
    config.checkpoint_every_seconds = 120.0
    return config
