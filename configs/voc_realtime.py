"""Trains the real-time detector: DINOv2-S at 182 pixels, with an upsampling convolutional head.

The first half of the trunk (backbone) is frozen.

    python train.py --config=configs/voc_realtime.py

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
    config.freeze = 2
    config.input_size = 182
    config.canvas_size = 336
    config.distil.update(imitate=True, teacher_size=280, extents=0.3)
    config.network.update(trunk="dinov2_small", head="conv_fine", dropout=0.0)
    config.grid.update(size=26, boxes=1, encoding="sides", activation="logistic")
    config.loss.update(box_error="diou", score_error="cross_entropy", radius=2.2, core=1.0, balance=0.5)
    config.loss.update(centre=12.0, size=12.0, no_object=1.0, classes=2.0)
    config.augment.update(jitter=0.12, zoom=1.35, saturation=1.3, exposure=1.3, min_visible=0.3)
    config.optimizer.update(name="muon", learning_rate=4e-3, schedule="linear", warmup_steps=60, weight_decay=0.1)
    config.optimizer.update(momentum=0.95, trunk_rate=0.025)
    config.batch_size = 16
    config.epochs = 11.0
    config.log_every = 50
    config.checkpoint_every_seconds = 300.0
    return config
