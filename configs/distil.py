"""Pretrains a trunk by feature distillation from a Hugging Face Hub trunk. The images need no labels.

yolo-jax pretrain --config=distil --data=DIRECTORY [--config.network.trunk=fast]
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.task = "distil"
    config.train_split = "trainval"
    config.input_size = 256
    config.augment.update(zoom=1.4, saturation=1.3, exposure=1.3)
    config.optimizer.update(name="muon", learning_rate=4e-3, schedule="cosine", warmup_steps=30, weight_decay=0.05)
    config.optimizer.momentum = 0.95
    config.optimizer.loss_scale = 1.0
    config.epochs = 100.0
    return config
