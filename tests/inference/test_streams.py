"""Cameras and network streams. Every connection goes to a server on the loopback interface."""

import contextlib
import ssl
from pathlib import Path

import av
import pytest
import trustme

import yolo_jax as yj
from tests.support.factories import wait_until
from tests.support.videos import HttpCameraHandler, RtspCameraHandler, decode_frame_indices, start_server, write_video
from yolo_jax.inference import protocols, streams
from yolo_jax.inference.streams import Stream, read_stream_frames

TLS_SOURCES = [
    pytest.param(HttpCameraHandler, "https://{}/live", id="mjpeg"),
    pytest.param(HttpCameraHandler, "https://{}/a.mkv", id="recording"),
    pytest.param(HttpCameraHandler, "https://{}/a.m3u8", id="hls"),
    pytest.param(RtspCameraHandler, "rtsps://{}/camera", id="rtsps"),
]


@pytest.fixture(autouse=True)
def _configure_connections(monkeypatch):
    monkeypatch.setattr(streams, "RECONNECT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def trusted_ca(tmp_path, monkeypatch):
    certificate_authority = trustme.CA()
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return certificate_authority


def create_ssl_context(certificate_authority, host_name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert(host_name).configure_cert(context)
    return context


def read_first_frame(url):
    with contextlib.closing(read_stream_frames(Stream(url))) as frames:
        return next(frames)


def test_live_stream_drops_stale_frames_and_reconnects(detector):
    with (
        start_server(HttpCameraHandler) as server,
        contextlib.closing(yj.detect(detector, f"http://{server.address}/live")) as results,
    ):
        first_result = next(results)
        initial_count = server.connection_count
        wait_until(lambda: server.connection_count > initial_count + 1)
        assert next(results).frame >= first_result.frame + 30


def test_recording_url_yields_every_frame(detector):
    write_video("a.mkv")
    with start_server(HttpCameraHandler) as server:
        assert decode_frame_indices(yj.detect(detector, f"http://{server.address}/a.mkv")) == list(range(12))


@pytest.mark.parametrize(("handler", "url"), TLS_SOURCES)
def test_tls_stream_accepts_certificate_from_ssl_cert_file(handler, url, trusted_ca):
    write_video("a.mkv")
    write_video("a.m3u8")
    with start_server(handler, create_ssl_context(trusted_ca)) as server:
        assert read_first_frame(url.format(server.address)).size == (64, 48)


@pytest.mark.parametrize(("handler", "url"), TLS_SOURCES)
@pytest.mark.parametrize("defect", ["unknown_ca", "wrong_host"])
def test_tls_stream_rejects_invalid_certificate(handler, url, defect, trusted_ca):
    is_unknown_ca = defect == "unknown_ca"
    context = create_ssl_context(trustme.CA()) if is_unknown_ca else create_ssl_context(trusted_ca, "other.invalid")
    with start_server(handler, context) as server, pytest.raises(yj.UserError, match="SSL_CERT_FILE") as error_info:
        read_first_frame(url.format(f"user:hunter2@{server.address}"))
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("is_trusted", [True, False])
def test_hls_segments_are_verified(is_trusted, trusted_ca):
    playlist = write_video("a.m3u8")
    segment_context = create_ssl_context(trusted_ca if is_trusted else trustme.CA())
    with (
        start_server(HttpCameraHandler, create_ssl_context(trusted_ca)) as playlist_server,
        start_server(HttpCameraHandler, segment_context) as segment_server,
        contextlib.nullcontext() if is_trusted else pytest.raises(yj.UserError, match="cannot be read"),
    ):
        playlist.write_text(playlist.read_text().replace("a0.ts", f"https://{segment_server.address}/a0.ts"))
        frames = read_stream_frames(Stream(f"https://{playlist_server.address}/a.m3u8"))
        assert decode_frame_indices(frames) == list(range(12))


def test_hls_playlist_cannot_read_local_files():
    playlist = write_video("a.m3u8")
    playlist.write_text(playlist.read_text().replace("a0.ts", Path("a0.ts").absolute().as_uri()))
    with start_server(HttpCameraHandler) as server, pytest.raises(yj.UserError, match="cannot be read"):
        read_first_frame(f"http://{server.address}/a.m3u8")


def test_http_stream_follows_redirect_to_https(trusted_ca):
    write_video("a.mkv")
    with (
        start_server(HttpCameraHandler) as http_server,
        start_server(HttpCameraHandler, create_ssl_context(trusted_ca)) as https_server,
    ):
        assert (
            read_first_frame(f"http://{http_server.address}/redirect?https://{https_server.address}/a.mkv").frame == 0
        )


def test_find_ca_file_uses_system_bundle_without_ssl_cert_file(monkeypatch):
    Path("system.pem").touch()
    monkeypatch.setattr(protocols, "SYSTEM_CA_FILES", ("absent.pem", "system.pem"))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert protocols.find_ca_file() == "system.pem"
    monkeypatch.setenv("SSL_CERT_FILE", "absent.pem")
    with pytest.raises(yj.UserError, match=r"SSL_CERT_FILE=absent\.pem"):
        protocols.find_ca_file()


def test_unsupported_scheme_error_lists_only_available_protocols(monkeypatch):
    monkeypatch.setitem(protocols.SCHEME_PROTOCOLS, "absent", "absent")
    protocols.list_supported_schemes.cache_clear()
    with pytest.raises(yj.UserError, match="absent://") as error_info:
        read_first_frame("absent://127.0.0.1/")
    listed_schemes = str(error_info.value).rpartition(": ")[2].rstrip(".").split(", ")
    assert {"rtsp", "rtsps", "http", "https"} <= set(listed_schemes)
    assert "absent" not in listed_schemes
    assert ("srt" in listed_schemes) == ("--enable-libsrt" in av._core.library_meta["libavformat"]["configuration"])


@pytest.mark.parametrize(
    "url", ["rtsp://me:p@ss/w#rd@host:554/", "rtsp://host:554/?token=rd", "rtsp://host:554/password=rd&channel=1"]
)
def test_stream_name_omits_credentials(url):
    assert str(Stream(url)) == "rtsp://host:554/"
    assert "rd" not in repr(Stream(url))


def test_missing_camera_raises_user_error(detector):
    with pytest.raises(yj.UserError, match="camera 97 cannot be read"):
        next(yj.detect(detector, "97"))
