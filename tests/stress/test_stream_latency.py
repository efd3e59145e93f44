"""Serves 720p H.264 faster than the detector can process it, and checks that latency and memory do not grow.

pytest -m stress -n0 -s tests/stress/test_stream_latency.py

STRESS_MINUTES sets the duration; the default is 10.
"""

import contextlib
import http.server
import itertools
import os
import time
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.videos import start_server

pytestmark = pytest.mark.stress

FRAME_RATE = 60
WIDTH, HEIGHT = 1280, 720
MAX_MEMORY_GROWTH = 1.1
MAX_LATENCY_GROWTH = 3  # With a queue of frames, latency would grow by tens of seconds per minute.


def encode_panning_second(image_path):
    """Returns the H.264 packets of one second of video. They start with a keyframe, so they can be looped."""
    image = Image.fromarray(yj.read_image(image_path)).resize((WIDTH + FRAME_RATE, HEIGHT))
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = WIDTH, HEIGHT
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, FRAME_RATE)
    encoder.options = {"tune": "zerolatency", "preset": "veryfast"}
    frames = [av.VideoFrame.from_image(image.crop((left, 0, left + WIDTH, HEIGHT))) for left in range(FRAME_RATE)]
    return [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]


def test_live_stream_latency_and_memory_stay_constant(voc_sample, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    packets = encode_panning_second(min(voc_sample.rglob("*.jpg")))

    class CameraHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.server.start_time = time.monotonic()
            for frame_index, packet in enumerate(itertools.cycle(packets)):
                time.sleep(max(0, self.server.start_time + frame_index / FRAME_RATE - time.monotonic()))
                self.wfile.write(packet)

    median_latencies = []
    memory_sizes = []
    with (
        start_server(CameraHandler) as server,
        contextlib.closing(yj.detect(yj.load("voc_realtime"), f"http://{server.address}/camera.h264")) as results,
    ):
        for minute in range(1, int(os.environ.get("STRESS_MINUTES", "10")) + 1):
            latencies = []
            for result in results:
                elapsed_seconds = time.monotonic() - server.start_time
                latencies.append(elapsed_seconds - result.frame / FRAME_RATE)
                if elapsed_seconds >= 60 * minute:
                    break
            median_latencies.append(np.median(latencies))
            memory_sizes.append(psutil.Process().memory_info().rss)
            print(
                f"minute {minute}: {len(latencies) / 60:.1f} results/s; median latency {median_latencies[-1]:.3f} s, "
                f"maximum {max(latencies):.3f} s; {memory_sizes[-1] / 1e6:.0f} MB"
            )
    assert median_latencies[-1] < MAX_LATENCY_GROWTH * median_latencies[0]
    assert memory_sizes[-1] < MAX_MEMORY_GROWTH * memory_sizes[0]
