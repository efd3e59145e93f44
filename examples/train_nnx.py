"""Trains a Flax NNX model in a custom loop, with the input pipeline, augmentation and loss of yolo_jax.

    python examples/train_nnx.py [--data=PATH] [--steps=N]

The default dataset is synthetic and needs no download.
"""

import argparse
import itertools

import jax
import numpy as np
import optax
from flax import nnx

import yolo_jax as yj

INPUT_SIZE = 112
CHANNELS = (3, 16, 32, 64, 128)  # Each block halves the resolution: 112 pixels give a 7 x 7 grid.
LOG_EVERY = 50


class SmallDetector(nnx.Module):
    """Maps images [N, 112, 112, 3] in 0..1 to the output grid [N, 7, 7, 5B + C]."""

    def __init__(self, grid: yj.Grid, rngs: nnx.Rngs) -> None:
        self.grid = grid
        self.blocks = nnx.List(
            nnx.Sequential(
                nnx.Conv(in_channels, out_channels, (4, 4), strides=2, use_bias=False, rngs=rngs),
                nnx.BatchNorm(out_channels, momentum=0.9, rngs=rngs),
                nnx.leaky_relu,
            )
            for in_channels, out_channels in itertools.pairwise(CHANNELS)
        )
        self.output = nnx.Conv(CHANNELS[-1], grid.depth, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.output(x)


@nnx.jit
def train_step(
    model: SmallDetector, optimizer: nnx.Optimizer, key: jax.Array, images: np.ndarray, objects: yj.Objects
) -> jax.Array:
    """Augments a uint8 batch on the device, updates `model` in place, and returns the mean loss."""
    pixels, objects = yj.augment(key, images, objects, yj.Augmentation())

    def compute_loss(model: SmallDetector) -> jax.Array:
        return yj.yolo_loss(model(pixels), objects, model.grid).total.mean()

    loss, gradients = nnx.value_and_grad(compute_loss)(model)
    optimizer.update(model, gradients)
    return loss


def train_model(data: str, step_count: int, batch_size: int) -> SmallDetector:
    """Trains on the train split of `data`, and returns the model in evaluation mode."""
    dataset = yj.open_dataset(data)
    model = SmallDetector(yj.Grid(size=7, boxes=2, classes=len(dataset.class_names)), nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(1e-3, step_count)), wrt=nnx.Param)

    batches = yj.create_batches(dataset.split("train"), batch_size, INPUT_SIZE, seed=0)  # Endless.
    for step, (images, objects) in enumerate(itertools.islice(batches, step_count), 1):
        key = jax.random.fold_in(jax.random.key(0), step)
        loss = train_step(model, optimizer, key, images, objects)
        if step in (1, step_count) or step % LOG_EVERY == 0:
            print(f"step {step}: loss {loss:.3f}")

    model.eval()
    return model  # To detect: yj.nms(*yj.decode(model(pixels), model.grid), score_threshold=0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo", help="a dataset directory or a TFDS name")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32)
    flags = parser.parse_args()
    train_model(flags.data, flags.steps, flags.batch_size)
