"""Trains Fast YOLO (nine convolutions), with batch norm, from random weights on VOC 2007 + 2012 trainval.

    python train.py --config=configs/voc_fast.py [--config.minutes=60]

Like configs/voc.py, this config uses feature distillation instead of ImageNet pretraining. The dense head needs the
full input size, so the `crops` training stage is omitted.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data = "voc/2007+voc/2012"
    config.train_split = "trainval"
    config.eval_split = "test"  # For monitoring only: the run saves its last weights.
    config.use_difficult = True
    config.start = "imitate"
    # As in configs/voc.py, the teacher outputs 20 x 20 positions. The upsampling factor `detail` is 4, not 2, because
    # this trunk's stride is 64, not 32.
    config.distil.update(teacher_size=280, detail=4)
    config.network.update(trunk="fast", head="dense_fast")
    config.stages.imitate.update(share="auto", input_size="auto")
    config.stages.whole.freeze = "auto"
    config.neighbours.weight = 1.0
    config.augment.update(jitter=0.12, zoom=1.4, saturation=1.4, exposure=1.4, min_visible=0.2)
    config.augment.update(mosaic="auto", blend="auto")
    config.optimizer.update(name="muon", learning_rate=3e-3, schedule="linear", loss_scale=1.0)
    config.optimizer.update(warmup_steps="auto", weight_decay="auto", average="auto", trunk_rate="auto")
    config.update(batch_size="auto", evaluations="auto")
    config.epochs = 600.0
    config.log_every = 100
    return config
