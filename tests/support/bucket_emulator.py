"""An in-process emulator for the subset of Google Cloud Storage's JSON API that the package uses."""

import contextlib
import http.server
import itertools
import json
import os
import re
import threading
import urllib.parse
from unittest import mock


class BucketEmulator(http.server.ThreadingHTTPServer):
    """Serves one bucket on a loopback port.

    Attributes:
      files: The (generation, content) of each object, by name.
      get_error_status: Called with each request's method and object name. It may return an HTTP status to fail with.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.files = {}
        self.get_error_status = lambda method, name: None
        self._generations = itertools.count(1)

    def put_object(self, name, content):
        self.files[name] = next(self._generations), content


@contextlib.contextmanager
def run_bucket_emulator():
    """Yields a running emulator, to which the Cloud Storage client sends all of its requests."""
    with BucketEmulator() as emulator:
        threading.Thread(target=emulator.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{emulator.server_port}", "NO_GCE_CHECK": "true"}
        try:
            with mock.patch.dict(os.environ, variables):
                yield emulator
        finally:
            emulator.shutdown()


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, status, body=None):
        if not isinstance(body, bytes):
            body = json.dumps(body or {"error": {"code": status}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def get_metadata(self, name):
        return {"name": name, "generation": str(self.server.files[name][0])}

    def read_multipart_upload(self):
        """Returns the object's name and content."""
        boundary = re.search('boundary="(.*)"', self.headers["Content-Type"])[1].encode()
        parts = self.rfile.read(int(self.headers["Content-Length"])).split(b"--" + boundary)[1:3]
        metadata, content = (part.split(b"\r\n\r\n", 1)[1].removesuffix(b"\r\n") for part in parts)
        return json.loads(metadata)["name"], content

    def handle_request(self):
        files = self.server.files
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        if self.command == "POST":
            name, content = self.read_multipart_upload()
        error_status = self.server.get_error_status(self.command, name)
        if error_status:
            return self.send_reply(error_status)
        if not name:
            names = sorted(name for name in files if name.startswith(query.get("prefix", "")))
            return self.send_reply(200, {"items": list(map(self.get_metadata, names))})
        if name not in files and self.command != "POST":
            return self.send_reply(404)
        generation = files[name][0] if name in files else 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return self.send_reply(412)
        if self.command == "DELETE":
            del files[name]
            return self.send_reply(204, b"")
        if self.command == "POST":
            self.server.put_object(name, content)
        return self.send_reply(200, files[name][1] if query.get("alt") == "media" else self.get_metadata(name))

    do_GET = do_POST = do_DELETE = handle_request
