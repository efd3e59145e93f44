"""Trains the paper's network, with batch norm, from random weights on VOC 2007 + 2012 trainval.

    python train.py --config=configs/voc.py [--config.minutes=60]

It uses the paper's loss, with Muon and with auxiliary losses that substitute for ImageNet pretraining: feature
distillation, and box and class targets for the cells around an object's center. See docs/recipe.md.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "voc/2007+voc/2012"
    config.train_split = "trainval"
    config.eval_split = "test"  # For monitoring only: the run saves its last weights.
    config.use_difficult = True
    config.start = "imitate"  # Random weights, with near-identity initialization and feature distillation.
    config.distil.teacher_size = 280
    config.network.update(head="auto", dropout="auto")
    # `share` is a training stage's fraction of the run's input pixels (steps x batch size x input size squared).
    # `freeze` is the number of frozen trunk layer groups.
    config.stages.imitate.update(share="auto", input_size="auto")
    config.stages.crops.update(share="auto", input_size="auto", freeze="auto")
    config.stages.whole.freeze = "auto"
    config.neighbours.weight = 1.0
    config.augment.update(jitter=0.12, zoom=1.4, saturation=1.4, exposure=1.4, min_visible=0.2)
    config.augment.update(mosaic="auto", blend="auto")  # `blend` is mixup.
    config.optimizer.update(name="muon", learning_rate=3e-3, schedule="linear", loss_scale=1.0)
    # `average` is the EMA decay, and `trunk_rate` multiplies the learning rate of the trunk (backbone).
    config.optimizer.update(warmup_steps="auto", weight_decay="auto", average="auto", trunk_rate="auto")
    config.update(batch_size="auto", evaluations="auto")
    config.epochs = 600.0
    config.log_every = 100
    return config
