"""Cloud Storage on loopback, as much of it as gcsfs and tensorstore use.

`python -m tests.bucket WORDS` is `pdisco WORDS` with short waits. It needs `Bucket.environment`.
"""

import http.server
import itertools
import json
import os
import re
import sys
import threading
from urllib.parse import parse_qsl, quote, unquote, urlsplit

NAME = "birds"
_WHEN = "2026-01-01T00:00:00.000Z"


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}  # name: content, generation
        self.refuses = lambda method, name: None  # gives a status to refuse with
        self.lock, self._generations, self._uploads = threading.Lock(), itertools.count(1), {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        # With these, neither client looks for credentials or for Google.
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, *details):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed, and cancel requests
            super().handle_error(*details)

    def __getitem__(self, name):
        return self.objects[name][0]

    def __setitem__(self, name, content):
        self.objects[name] = content, next(self._generations)

    def fill(self, prefix, folder):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self[f"{prefix}/{file.relative_to(folder)}"] = file.read_bytes()
        return f"gs://{NAME}/{prefix}"

    def answer(self, method, url, headers, body):
        """A status, a body and headers."""
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        bucket, objects, name = re.search(r"/b/([^/]+)(/o)?/?(.*)", path).groups()
        name, kind = unquote(name) or query.get("name"), query.get("uploadType")
        if kind == "resumable":
            name = name or json.loads(body)["name"]
        if status := self.refuses(method, name) or (bucket != NAME and 404):
            return status, {"error": {"code": status, "message": "Refused"}}, {}
        if not name:
            return 200, self._listing(query) if objects else {"name": NAME}, {}
        content, generation = self.objects.get(name, (None, 0))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {}, {}
        if kind == "resumable":
            self._uploads[name] = b""
            return 200, {}, {"Location": f"{self.url}/b/{NAME}/o?uploadType=chunk&name={quote(name)}"}
        if kind == "chunk":
            body = self._uploads[name] = self._uploads[name] + body
            if headers["Content-Range"].endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        if method == "POST":
            self[name] = body
            return 200, self._described(name), {}
        if content is None:
            return 404, {}, {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, self._described(name), {}
        stamp = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if "Range" not in headers:
            return 200, content, stamp
        start, end = headers["Range"].removeprefix("bytes=").split("-")
        part = content[int(start) : int(end or len(content)) + 1]
        span = f"bytes {start}-{int(start) + len(part) - 1}/{len(content)}"
        return 206, part, stamp | {"Content-Range": span}

    def _described(self, name):
        content, generation = self.objects[name]
        numbers = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        return {"bucket": NAME, "name": name, "updated": _WHEN, "timeCreated": _WHEN, **numbers}

    def _listing(self, query):
        prefix = query.get("prefix", "")
        names = [name for name in sorted(self.objects) if name.startswith(prefix)]
        deeper = {name for name in names if query.get("delimiter") and "/" in name[len(prefix) :]}
        return {
            "kind": "storage#objects",
            "items": [self._described(name) for name in names if name not in deeper],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper}),
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.server.answer(self.command, self.path, self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    from unittest import mock

    from orbax.checkpoint._src.path import gcs_utils

    from pdisco_jax import cli
    from pdisco_jax.runtime import buckets

    assert os.environ["STORAGE_EMULATOR_HOST"].startswith("http://127.0.0.1:")
    with (
        mock.patch("google.auth.default", side_effect=AssertionError("something looked for credentials")),
        # orbax asks Google what kind of bucket it is, whatever the environment says.
        mock.patch.object(gcs_utils, "_get_bucket_info", return_value=gcs_utils._BucketInfo()),
        mock.patch.multiple(buckets, _BETWEEN_RENEWALS=0.2, _LEASE_LASTS=2, _BETWEEN_UPLOADS=0.1),
    ):
        sys.exit(cli.main())
