"""Trains YOLO VGG-16: the paper's detection layers, with batch norm, on an ImageNet VGG-16 from the Hugging Face Hub.

python train.py --config=configs/voc_vgg16.py
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "voc/2007+voc/2012"
    config.train_split = "trainval"
    config.eval_split = "test"  # For monitoring only: the run saves its last weights.
    config.start = "hub"
    config.network.trunk = "vgg16"
    config.optimizer.learning_rate = 5e-3
    config.optimizer.clip_norm = 20.0  # Not in the paper. Without it the dense layers diverge at small batches.
    config.optimizer.trunk_rate = 0.2  # VGG-16 has no batch norm, so it is unstable at the full rate.
    return config
