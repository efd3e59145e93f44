"""Writes synthetic videos whose frames encode their own index, and streams them from loopback servers."""

import contextlib
import http.client
import http.server
import io
import itertools
import socketserver
import struct
import threading
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

FRAME_SIZE = (64, 48)
FRAME_RATE = 25
GRAY_STEP = 20
MJPEG_FRAMES_PER_CONNECTION = 40
FRAME_INTERVAL_SECONDS = 0.005
SESSION_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:track\r\n"
)


def create_gray_frame(frame_index):
    return Image.new("RGB", FRAME_SIZE, (GRAY_STEP * frame_index % 256,) * 3)


def create_noise_frame(frame_index):
    """Returns an incompressible frame, so that all frames of a video have about the same number of bytes."""
    return Image.fromarray(np.random.default_rng(frame_index).integers(0, 256, (*FRAME_SIZE[::-1], 3), np.uint8))


def decode_frame_indices(frames):
    """Returns the index that `create_gray_frame` encoded in each frame's brightness."""
    return [round(frame.image.mean() / GRAY_STEP) for frame in frames]


def write_video(
    path,
    codec="libx264",
    timestamps=range(12),
    create_frame=create_gray_frame,
    pixel_aspect=None,
    title=None,
    audio_seconds=0,
    options=None,
):
    """Writes a frame at each of `timestamps`, which are in units of 1 / FRAME_RATE seconds."""
    with av.open(str(path), "w", container_options=options) as container:
        if title:
            container.metadata["title"] = title
        stream = container.add_stream(codec, FRAME_RATE)
        audio_stream = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        context = stream.codec_context
        context.width, context.height = FRAME_SIZE
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if pixel_aspect:
            context.sample_aspect_ratio = pixel_aspect
        for frame_index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_image(create_frame(frame_index))
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode())
    return Path(path)


class HttpCameraHandler(http.server.SimpleHTTPRequestHandler):
    """Serves /live as Motion JPEG, /redirect?URL as a redirect, and other paths from the working directory."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path.startswith("/live"):
            self.send_mjpeg()
        elif self.path.startswith("/redirect?"):
            self.send_response(302)
            self.send_header("Location", self.path.partition("?")[2])
            self.end_headers()
        else:
            super().do_GET()

    def send_mjpeg(self):
        self.server.connection_count += 1
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        for frame_index in range(MJPEG_FRAMES_PER_CONNECTION):
            buffer = io.BytesIO()
            create_gray_frame(frame_index).save(buffer, "JPEG")
            header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % buffer.tell()
            self.wfile.write(header + buffer.getvalue() + b"\r\n")
            time.sleep(FRAME_INTERVAL_SECONDS)


class RtspCameraHandler(socketserver.StreamRequestHandler):
    """A minimal RTSP server (RFC 2326) that sends H.264 over RTP (RFC 6184), interleaved on the same connection."""

    def handle(self):
        while request_line := self.rfile.readline():
            method = request_line.split()[0].decode()
            sequence_number = http.client.parse_headers(self.rfile)["CSeq"]
            body = SESSION_DESCRIPTION if method == "DESCRIBE" else ""
            response = (
                f"RTSP/1.0 200 OK\r\nCSeq: {sequence_number}\r\nSession: 1\r\n"
                f"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            )
            self.wfile.write(response.encode())
            if method == "PLAY":
                self.send_h264()

    def send_h264(self):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.width, encoder.height = FRAME_SIZE
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, FRAME_RATE)
        encoder.options = {"tune": "zerolatency", "g": "1"}
        sequence_numbers = itertools.count()
        for frame_index in itertools.count():
            timestamp = frame_index * 90_000 // FRAME_RATE
            for packet in encoder.encode(av.VideoFrame.from_image(create_gray_frame(frame_index))):
                for nal_unit in bytes(packet).split(b"\0\0\1")[1:]:
                    rtp_header = struct.pack("!BBHII", 0x80, 96, next(sequence_numbers) % 2**16, timestamp, 1)
                    rtp_packet = rtp_header + nal_unit.rstrip(b"\0")
                    self.wfile.write(struct.pack("!cBH", b"$", 0, len(rtp_packet)) + rtp_packet)
            time.sleep(FRAME_INTERVAL_SECONDS)


class LoopbackServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    connection_count = 0

    def handle_error(self, *_):
        """Ignores the errors of a client that disconnects in the middle of a stream."""

    @property
    def address(self):
        return f"127.0.0.1:{self.server_address[1]}"


@contextlib.contextmanager
def start_server(handler, ssl_context=None):
    """Yields a running `LoopbackServer`, which uses TLS if `ssl_context` is given."""
    with LoopbackServer(("127.0.0.1", 0), handler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
