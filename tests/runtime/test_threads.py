import contextlib
import itertools

from yolo_jax.runtime.threads import prefetch_map


def test_prefetch_map_keeps_order_and_bounds_read_ahead():
    counter = itertools.count()
    with contextlib.closing(prefetch_map(lambda item: -item, counter, buffer_size=3)) as results:
        assert list(itertools.islice(results, 5)) == [0, -1, -2, -3, -4]
    assert next(counter) == 5 + 3
