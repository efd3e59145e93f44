"""Opens a stream URL with PyAV: the supported protocols and TLS certificate verification."""

import errno
import functools
import io
import os
import ssl
import warnings
from typing import Any

from yolo_jax import limits
from yolo_jax.errors import UserError
from yolo_jax.inference.video import NO_PROTOCOLS, import_pyav
from yolo_jax.runtime.paths import parse_path

# Each URL scheme, with the FFmpeg protocol that it requires. RTSP is a demuxer on top of TCP or TLS.
SCHEME_PROTOCOLS = {
    "rtsp": "tcp", "rtsps": "tls", "rtmp": "rtmp", "rtmps": "rtmps", "http": "http", "https": "https",
    "udp": "udp", "tcp": "tcp", "rtp": "rtp", "srt": "srt",
}  # fmt: skip
TLS_SCHEMES = ("rtsps", "rtmps", "https")
# Excludes "file", so that a server's playlist cannot read local files.
PROTOCOL_WHITELIST = ",".join([*SCHEME_PROTOCOLS, "tls", "crypto", "httpproxy"])
TIMEOUT_SECONDS = 10.0
# The CA bundles of Debian, Ubuntu, Alpine and Arch, and of SUSE. PyAV's wheels only search the path of Red Hat's.
SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/ca-bundle.pem")


def open_url(url: str, display_name: str) -> Any:
    """Opens a network stream. TLS connections verify the server's certificate and host name.

    Args:
      url: may contain credentials.
      display_name: the URL without credentials, for messages.

    Returns:
      A PyAV input container.

    Raises:
      UserError: if the scheme is unsupported, or the TLS connection fails.
      av.FFmpegError: if the stream cannot be opened for another reason.
    """
    av = import_pyav(display_name)
    scheme, _, remainder = url.partition("://")
    scheme = scheme.lower()
    if scheme not in list_supported_schemes():
        raise UserError(
            f"{display_name} has an unsupported URL scheme. The installed FFmpeg supports: "
            f"{', '.join(list_supported_schemes())}."
        )
    url = f"{scheme}://{remainder}"
    options = {"protocol_whitelist": PROTOCOL_WHITELIST, "tls_verify": "1"}
    ca_file = find_ca_file()
    if ca_file:
        options["ca_file"] = ca_file  # For every scheme, since http:// may redirect to https://.
    if scheme.startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"  # UDP loses packets.

    try:
        return _open_container(av, url, options)
    except av.InvalidDataError:
        if not scheme.startswith("http"):
            raise
        # FFmpeg's HLS demuxer does not pass `ca_file` to the requests for segments, so they are opened here.
        open_segment = functools.partial(_open_hls_resource, av, options)
        return _open_container(av, url, options | {"http_persistent": "0"}, format="hls", io_open=open_segment)
    except av.FFmpegError as error:
        if scheme not in TLS_SCHEMES or error.errno != errno.EIO:  # FFmpeg reports every TLS failure as EIO.
            raise
        raise UserError(
            f"{display_name} cannot be read: the TLS connection failed. The server's certificate must match its host "
            f"name and be signed by a CA in {ca_file or 'the system trust store'}. Set SSL_CERT_FILE to use another "
            "CA file."
        ) from None  # The cause contains the URL's password.


@functools.cache
def list_supported_schemes() -> tuple[str, ...]:
    """Returns the URL schemes whose protocols the installed FFmpeg was built with. It opens no connection."""
    av = import_pyav("A stream")
    schemes = []
    for scheme, protocol in SCHEME_PROTOCOLS.items():
        # PyAV has no list of protocols. FFmpeg looks a protocol up before it applies the whitelist, which rejects it.
        try:
            av.open(f"{protocol}://", container_options=NO_PROTOCOLS)
        except av.ProtocolNotFoundError:
            continue
        except av.FFmpegError:
            schemes.append(scheme)
    return tuple(schemes)


def find_ca_file() -> str | None:
    """Returns SSL_CERT_FILE, else the system's CA bundle, else None, for FFmpeg's default trust store.

    Raises:
      UserError: if SSL_CERT_FILE is set, but is not a file.
    """
    if configured_file := os.environ.get("SSL_CERT_FILE"):
        path = parse_path(configured_file)
        if not path.is_file():
            raise UserError(f"SSL_CERT_FILE={configured_file} is not a file. Set it to a PEM file of CA certificates.")
        return str(path)
    candidates = (*SYSTEM_CA_FILES, ssl.get_default_verify_paths().openssl_cafile)
    return next(filter(os.path.isfile, candidates), None)


def _open_container(av: Any, url: str, options: dict[str, str], **open_arguments: Any) -> Any:
    # A connection without TLS leaves the TLS options unused.
    with warnings.catch_warnings(action="ignore", category=av.UnusedOptionWarning):
        return av.open(url, container_options=options, timeout=TIMEOUT_SECONDS, **open_arguments)


def _open_hls_resource(
    av: Any, options: dict[str, str], url: str, _flags: int, request_options: dict[str, str]
) -> io.BytesIO:
    """PyAV's `io_open` callback. Downloads a playlist, key or segment with FFmpeg's raw "data" demuxer."""
    content = io.BytesIO()
    with _open_container(av, url, request_options | options, format="data") as container:
        for packet in container.demux():
            content.write(bytes(packet))
            limits.validate_limit(limits.MAX_IMAGE_BYTES, content.tell(), "The size of an HLS segment in bytes")
    content.seek(0)
    return content
