import errno
import io
import struct
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from tests.support.factories import write_file
from yolo_jax.training.run.metrics import MetricWriter, read_log


def read_summaries(workdir):
    """Returns the step and value of each TensorBoard tag."""
    (path,) = (workdir / "tensorboard").iterdir()
    summaries = {}
    with path.open("rb") as file:
        while header := file.read(12):  # A record is its length, a CRC, the event and another CRC.
            event = Event.FromString(file.read(struct.unpack("<QI", header)[0]))
            file.read(4)
            summaries |= {value.tag: (event.step, value) for value in event.summary.value}
    return summaries


def test_metric_writer_writes_config_scalars_and_images(tmp_path):
    image = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    with MetricWriter(tmp_path / "log.jsonl", 0, 9) as writer:
        writer.write_config({"batch_size": 4})
        writer.write({"step": 3, "skipped": 0, "val_loss": 1.5})
        writer.write_scalars(3, {"ap/A+": 0.25, "ap/A*": 0.5})
        writer.write_images(3, {"detections/0": image})
    summaries = read_summaries(tmp_path)
    assert b'"batch_size": 4' in summaries["config/text_summary"][1].tensor.string_val[0]
    assert [summaries[tag][1].simple_value for tag in ("val_loss", "ap/A+", "ap/A*")] == [1.5, 0.25, 0.5]
    step, value = summaries["detections/0"]
    assert step == 3
    np.testing.assert_array_equal(Image.open(io.BytesIO(value.image.encoded_image_string)), image)
    assert read_log(tmp_path / "log.jsonl") == [{"step": 3, "skipped": 0, "val_loss": 1.5}]


def test_metric_writer_logs_custom_terms_after_builtin_ones(tmp_path, caplog):
    with MetricWriter(tmp_path / "log.jsonl", 0, 10) as writer:
        writer.write({"step": 2, "epoch": 1.0, "focal": 0.5, "loss": 2.0, "skipped": 1, "val_loss": 3.0, "map": 0.25})
    expected = "step  2/10 | loss 2.000  focal 0.500 | 1 non-finite step skipped | val_loss 3.000 | mAP 25.0"
    assert caplog.messages == [expected]


def test_metric_writer_drops_corrupt_rows_and_rows_after_resumed_step(tmp_path, caplog):
    lines = [b'{"step": 2}\n', b'{"step": \0\xff\n', bytes(50) + b'{"step": 6}\n', b'{"step": 8}\n', b'{"step": 1']
    path = write_file(tmp_path / "log.jsonl", b"".join(lines))
    with MetricWriter(path, 6, 10) as writer:
        writer.write({"step": 7, "skipped": 0})
    assert [row["step"] for row in read_log(path)] == [2, 6, 7]
    assert caplog.text.count("skipped 1 corrupt row") == 1


def test_metric_writer_raises_on_full_disk(tmp_path):
    with (
        MetricWriter(tmp_path / "log.jsonl", 0, 1) as writer,
        mock.patch.object(EventsWriter, "write_event", side_effect=OSError(errno.ENOSPC, "full")),
        pytest.raises(OSError, match="full"),
    ):
        writer.write({"step": 1, "skipped": 0})
