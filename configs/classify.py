"""Pretrains a trunk by classification at 224 pixels, with an average pool and one dense layer, as the paper does.

    yolo-jax pretrain --config=classify --data=DIRECTORY_OR_TFDS_NAME [--config.network.trunk=fast]

The directory has one subdirectory of images per class.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.task = "classify"
    config.input_size = 224
    config.augment.update(zoom=1.2, hue=0.05)
    config.optimizer.update(name="adamw", learning_rate=2e-3, schedule="cosine", warmup_steps=100, weight_decay=0.05)
    config.optimizer.loss_scale = 1.0
    config.epochs = 90.0
    config.keep = "best"
    return config
