"""Implements the PyTorch input pipeline: the paper's augmentation in a tuned DataLoader."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

import yolo_jax as yj
from yolo_jax.data.batches import ResizedImageDataset, pad_objects
from yolo_jax.ops.augment import MIN_BOX_SIZE
from yolo_jax.runtime.threads import CPU_COUNT, prefetch_map

AUGMENTATION = yj.Augmentation()


class AugmentedDataset(torch.utils.data.Dataset[tuple[np.ndarray, ...]]):
    """Augments images from the same decoded-image cache as `yj.train`. Pixels stay uint8 on the host."""

    def __init__(self, dataset: ResizedImageDataset) -> None:
        self._dataset = dataset
        self._object_capacity = max(1, int(dataset.object_counts.max()))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        pixels, objects = self._dataset[index]
        boxes, labels, valid = map(np.asarray, pad_objects(objects, self._object_capacity))

        offsets = [random.uniform(-AUGMENTATION.jitter, AUGMENTATION.jitter) for _ in range(4)]
        crop = np.add([0, 0, 1, 1], offsets, dtype=np.float32)  # xyxy, relative to the image size.
        image = Image.fromarray(pixels).crop(tuple((crop * len(pixels)).tolist()))
        image = image.resize(pixels.shape[:2], Image.Resampling.BILINEAR)
        boxes = ((boxes - np.tile(crop[:2], 2)) / np.tile(crop[2:] - crop[:2], 2)).clip(0, 1)

        image = ImageEnhance.Color(image).enhance(_sample_scale_factor(AUGMENTATION.saturation))
        image = ImageEnhance.Brightness(image).enhance(_sample_scale_factor(AUGMENTATION.exposure))
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]

        valid = valid & (boxes[:, 2:] - boxes[:, :2] >= MIN_BOX_SIZE).all(-1)
        order = np.random.permutation(len(valid))
        return np.array(image), boxes[order], labels[order], valid[order]


def _sample_scale_factor(max_factor: float) -> float:
    """Returns a factor from 1 to `max_factor`, or its reciprocal."""
    return random.uniform(1, max_factor) ** random.choice((-1, 1))


def load_batches(dataset: ResizedImageDataset, batch_size: int, step_count: int, device: str) -> Iterator[list[Any]]:
    """Yields [images, boxes, labels, valid] on `device`. The images are normalized NCHW, in channels-last memory."""
    for _ in prefetch_map(dataset.__getitem__, range(len(dataset)), CPU_COUNT):
        pass  # Fills the cache, which the forked workers inherit.
    augmented_dataset = AugmentedDataset(dataset)
    loader: Any = torch.utils.data.DataLoader(
        augmented_dataset,
        batch_size,
        sampler=torch.utils.data.RandomSampler(augmented_dataset, num_samples=batch_size * step_count),
        num_workers=max(1, CPU_COUNT - 1),
        pin_memory=device == "cuda",
        prefetch_factor=2,
        multiprocessing_context="fork",
    )
    for batch in loader:
        images, *objects = (tensor.to(device, non_blocking=True) for tensor in batch)
        yield [images.permute(0, 3, 1, 2) / 127.5 - 1, *objects]
