from pathlib import Path

import av
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.commands import create_smooth_image
from tests.support.factories import write_file
from tests.support.videos import create_gray_frame, create_noise_frame, decode_frame_indices, write_video
from yolo_jax.inference.inputs import find_inputs
from yolo_jax.inference.video import is_video, read_frames


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.MTS", "libx264"), ("a.flv", "flv"), ("a.asf", "wmv2")]
)
def test_read_frames_starts_at_zero_in_any_container(name, codec, caplog):
    path = write_video(name, codec)
    write_file(Path("notes.txt"), "a")
    write_file(Path("more.TXT"), "b")
    assert find_inputs(["."]) == [path]
    assert caplog.messages == ["note: skipped 2 files in . (not an image or video extension): 2 .txt"]
    frames = list(read_frames(path.rename("no_extension")))
    assert decode_frame_indices(frames) == list(range(12))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("notes.txt", "Plain text.\n" * 500),
    ],
    ids=["hls", "concat", "text"],
)
def test_read_frames_rejects_playlists_and_text(name, text):
    write_video("other.ts")
    with pytest.raises(yj.UserError, match=name):
        list(read_frames(write_file(Path(name), text)))


def test_read_frames_skips_corrupt_frame(caplog):
    path = write_video("a.avi", "mjpeg")
    with av.open(str(path)) as container:
        fifth_packet = bytes(list(container.demux())[4])
    path.write_bytes(path.read_bytes().replace(fifth_packet, bytes(len(fifth_packet))))
    frames = list(read_frames(path))
    assert decode_frame_indices(frames) == [frame.frame for frame in frames] == [0, 1, 2, 3, *range(5, 12)]
    assert caplog.messages == ["note: skipped 1 corrupt frame of a.avi"]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", {}),
        ("longer_audio.mkv", "libx264", {"audio_seconds": 3}),
        ("variable_rate.mkv", "libx264", {"timestamps": [*range(29), 149]}),
        ("late_start.mkv", "libx264", {"timestamps": range(100, 130)}),
        ("a.webm", "libvpx", {}),
        ("a.mp4", "libx264", {"options": {"movflags": "faststart"}}),
        ("longer_audio.mp4", "libx264", {"options": {"movflags": "faststart"}, "audio_seconds": 3}),
        ("fragmented.mp4", "libx264", {"options": {"movflags": "empty_moov", "frag_duration": "500000"}}),
        ("a.avi", "mjpeg", {}),
        ("b.avi", "mpeg4", {}),
        ("a.flv", "flv", {}),
        ("a.wmv", "wmv2", {}),
    ],
)
def test_read_frames_warns_only_if_truncated(name, codec, options, caplog):
    path = write_video(name, codec, create_frame=create_noise_frame, **{"timestamps": range(30)} | options)
    assert len(list(read_frames(path))) == 30
    assert not caplog.messages
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 0 < len(list(read_frames(path))) < 30
    assert name in caplog.messages[-1]
    assert "truncated" in caplog.messages[-1]


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_read_frames_warns_if_transport_stream_ends_inside_packet(name, caplog):
    path = write_video(name, create_frame=create_noise_frame)
    assert len(list(read_frames(path))) == 12
    assert not caplog.messages
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    assert 0 < len(list(read_frames(path))) < 12
    assert "truncated" in caplog.messages[-1]


def test_read_frames_rejects_mp4_truncated_before_its_index():
    path = write_video("a.mp4", create_frame=create_noise_frame)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(yj.UserError, match=r"a\.mp4.*truncated"):
        list(read_frames(path))


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_read_frames_reads_animations(name):
    first_frame, *other_frames = map(create_gray_frame, range(5))
    first_frame.save(name, save_all=True, append_images=other_frames, duration=100, lossless=True)
    assert is_video(Path(name))
    frames = list(read_frames(Path(name), every=2))
    assert decode_frame_indices(frames) == [frame.frame for frame in frames] == [0, 2, 4]
    assert frames[-1].seconds == pytest.approx(0.4)


def test_read_frames_accepts_non_utf8_metadata():
    path = write_video("a.mkv", title="cafe!")
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert len(list(read_frames(path))) == 12


def test_read_frames_applies_display_rotation():
    expected = create_smooth_image((60, 90))
    with av.open("phone.mov", "w") as container:
        stream = container.add_stream("libx264")
        stream.codec_context.width, stream.codec_context.height = 90, 60
        stream.set_display_rotation(-90)
        container.mux(stream.encode(av.VideoFrame.from_image(expected.rotate(90, expand=True))) + stream.encode())
    (frame,) = read_frames(Path("phone.mov"))
    assert np.abs(np.float32(frame.image) - np.float32(expected)).mean() < 8
