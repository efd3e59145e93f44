import itertools

from tests.support.factories import create_synthetic_splits
from yolo_jax.data import batches


def test_batch_indices_permute_each_epoch_differently():
    stream = [index for step in range(15) for index in batches.get_batch_indices(20, 4, seed=0, step=step)]
    epochs = list(itertools.batched(stream, 20, strict=True))
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len({*epochs, tuple(batches.get_batch_indices(20, 20, seed=1, step=0))}) == 4


def test_image_cache_uses_quarter_of_process_memory_limit(monkeypatch):
    image_bytes = 32 * 32 * 3
    monkeypatch.setattr(batches, "get_process_memory_limit", lambda: int(4 * 3.5 * image_bytes))
    dataset = batches.ResizedImageDataset(*create_synthetic_splits(train=6), 32, "antialiased")
    first_epoch = [dataset[index][0] for index in range(6)]
    assert [dataset[index][0] is first_epoch[index] for index in range(6)] == [True] * 3 + [False] * 3
