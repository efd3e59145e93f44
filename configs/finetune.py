"""Fine-tunes a bundled detector on your own labeled dataset.

    python train.py --config=configs/finetune.py --data=PATH [--config.start=voc_realtime]

The grid size, input size, tiling and run length are inferred from the data. A CPU trains only the head, on cached
features; an accelerator trains the trunk too. Horizontal flips and hue shifts are disabled, because two classes may
differ only in orientation or color.
"""

from ml_collections import ConfigDict

from yolo_jax.training.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.start = "shipped"
    config.update(input_size="auto", tile_size="auto", steps="auto", cached_views="auto", freeze="auto")
    config.use_difficult = True
    config.network.update(trunk="dinov2_small_fine", head="conv", dropout=0.0)
    # These depend on whether the initial model has the data's classes. See training/config/transfer_defaults.py.
    config.interpolation = "auto"
    config.grid.update(size="auto", boxes="auto", encoding="auto", activation="auto")
    config.loss.update(box_error="auto", score_error="auto", radius="auto", core="auto", balance="auto")
    config.loss.update(centre="auto", size="auto", no_object="auto", classes="auto")
    config.augment.update(jitter=0.1, zoom=1.2, mirror=False, saturation=1.15, exposure=1.15, min_visible=0.3)
    config.optimizer.update(name="muon", learning_rate=6e-3, schedule="cosine", warmup_steps=30, weight_decay=0.1)
    config.optimizer.momentum = 0.95
    config.optimizer.trunk_rate = 0.005
    config.batch_size = 8
    config.keep = "best"
    config.log_every = 25
    config.checkpoint_every_seconds = 60.0
    return config
