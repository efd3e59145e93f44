"""Trains with the paper's exact recipe: no batch norm, 271,703,550 parameters, SGD at a peak rate of 1e-2.

    python train.py --config=configs/voc_paper.py --config.start=extraction.conv.weights

Like the paper, it needs a trunk pretrained on ImageNet, such as Darknet's. configs/voc.py needs none.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "voc/2007+voc/2012"
    config.train_split = "trainval"
    config.eval_split = "test"  # For monitoring only: the run saves its last weights.
    config.start = ""  # Required: pass the pretrained trunk as --config.start.
    config.network.batch_norm = False
    return config
