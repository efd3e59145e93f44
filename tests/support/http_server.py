"""Runs an HTTP server on a loopback port."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def run_http_server(handler_class):
    """Yields the base URL of a running server."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
