"""Downloading an archive from mirrors that fail in different ways."""

import hashlib
import http.server
import random
import subprocess
import sys
import tarfile

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.http_server import run_http_server
from yolo_jax.data.formats import voc_archives

CONTENT = tarfile.TarInfo("a").tobuf() + random.Random(0).randbytes(4608)
ARCHIVE = voc_archives.Archive("VOCtest_06-Nov-2007.tar", len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
ERROR_PAGE = b"<html>Service unavailable</html>" * 50
OFFSET = 1000  # The size of the partial file.


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    """The first component of the URL's path selects the behavior. Each request is appended to `requests`."""

    requests = None

    def log_message(self, *_):
        pass

    def do_GET(self):
        mirror = self.path.split("/")[1]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.requests.append((mirror, start))
        content = {"corrupt": CONTENT[:-1] + b"?", "ranged_error_page": ERROR_PAGE}.get(mirror, CONTENT)
        if mirror == "down":
            self.send_error(404)
        elif mirror == "error_page":
            self.send_body(200, ERROR_PAGE, {"Content-Length": len(ERROR_PAGE)})
        elif mirror == "unsized_error_page":
            self.send_body(200, ERROR_PAGE, {})
        elif mirror == "no_ranges" or not start:
            self.send_body(200, content, {"Content-Length": len(content)})
        elif start == len(content):
            self.send_body(416, b"", {"Content-Range": f"bytes */{start}"})
        else:
            headers = {
                "Content-Length": len(content) - start,
                "Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}",
                "Content-Type": "text/html" if mirror == "ranged_error_page" else "application/x-tar",
            }
            self.send_body(206, content[start : start + 2048 if mirror == "disconnecting" else None], headers)

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server_url(monkeypatch):
    monkeypatch.setattr(MirrorHandler, "requests", [])
    monkeypatch.setattr(voc_archives, "CHUNK_BYTES", 256)
    monkeypatch.setattr(voc_archives, "OFFICIAL_MIRRORS", [])
    monkeypatch.delenv(voc_archives.MIRROR_VARIABLE, raising=False)
    with run_http_server(MirrorHandler) as url:
        yield url


def download_from(server_url, mirrors, directory):
    voc_archives.OFFICIAL_MIRRORS[:] = [f"{server_url}/{mirror}" for mirror in mirrors]
    (path,) = voc_archives.download_archives([ARCHIVE], directory)
    return path


BAD_MIRRORS = ["down", "error_page", "unsized_error_page", "ranged_error_page"]


@pytest.mark.parametrize("bad_mirror", [*BAD_MIRRORS, "corrupt"])
def test_download_resumes_from_same_offset_after_bad_response(server_url, tmp_path, bad_mirror):
    write_file(tmp_path / f"{ARCHIVE.name}.official.partial", CONTENT[:OFFSET])
    path = download_from(server_url, [bad_mirror, "valid"], tmp_path)
    assert path.read_bytes() == CONTENT
    assert MirrorHandler.requests == [(bad_mirror, OFFSET), ("valid", OFFSET)]
    assert list(tmp_path.iterdir()) == [path]


def test_failed_download_keeps_partial_file(server_url, tmp_path):
    partial_path = write_file(tmp_path / f"{ARCHIVE.name}.official.partial", CONTENT[:OFFSET])
    with pytest.raises(yj.UserError, match=r"Could not download .*wrong checksum"):
        download_from(server_url, [*BAD_MIRRORS, "corrupt"], tmp_path)
    assert partial_path.read_bytes() == CONTENT[:OFFSET]


@pytest.mark.parametrize(
    ("mirror", "partial_content", "expected_offsets"),
    [
        pytest.param("no_ranges", CONTENT[:OFFSET], [OFFSET], id="server ignores Range"),
        pytest.param("disconnecting", CONTENT[:OFFSET], [OFFSET, OFFSET + 2048, OFFSET + 4096], id="connection breaks"),
        pytest.param("valid", ERROR_PAGE[:OFFSET], [OFFSET, 0], id="corrupt partial file"),
        pytest.param("valid", CONTENT, [], id="complete partial file"),
    ],
)
def test_download_completes_partial_file(server_url, tmp_path, mirror, partial_content, expected_offsets):
    write_file(tmp_path / f"{ARCHIVE.name}.official.partial", partial_content)
    assert download_from(server_url, [mirror], tmp_path).read_bytes() == CONTENT
    assert [offset for _, offset in MirrorHandler.requests] == expected_offsets


@pytest.mark.parametrize("offset", [0, OFFSET])
@pytest.mark.parametrize("bad_mirror", BAD_MIRRORS)
def test_custom_mirror_error_page_is_not_saved(server_url, tmp_path, monkeypatch, bad_mirror, offset):
    partial_path = write_file(tmp_path / f"{ARCHIVE.name}.own.partial", CONTENT[:offset])
    monkeypatch.setenv(voc_archives.MIRROR_VARIABLE, f"{server_url}/{bad_mirror}")
    with pytest.raises(yj.UserError, match="Could not download"):
        voc_archives.download_archives([ARCHIVE], tmp_path)
    assert partial_path.read_bytes() == CONTENT[:offset]


def test_custom_mirror_accepts_complete_partial_file(server_url, tmp_path, monkeypatch):
    write_file(tmp_path / f"{ARCHIVE.name}.own.partial", CONTENT)
    monkeypatch.setenv(voc_archives.MIRROR_VARIABLE, f"{server_url}/valid")
    assert voc_archives.download_archives([ARCHIVE], tmp_path)[0].read_bytes() == CONTENT


def test_download_rejects_existing_file_with_wrong_checksum(server_url, tmp_path):
    write_file(tmp_path / ARCHIVE.name, ERROR_PAGE)
    with pytest.raises(yj.UserError, match="does not have the official archive's checksum"):
        download_from(server_url, ["valid"], tmp_path)


def test_download_ignores_hf_hub_offline(server_url, tmp_path, monkeypatch):
    """Runs in a new process, since huggingface_hub reads the variable when it is imported."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv(voc_archives.MIRROR_VARIABLE, f"{server_url}/valid")
    program = (
        "import pathlib, sys; from yolo_jax.data.formats.voc_archives import Archive, download_archives; "
        f"download_archives([{ARCHIVE!r}], pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert (tmp_path / ARCHIVE.name).read_bytes() == CONTENT
