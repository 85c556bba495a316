"""The routes of the Hugging Face hub that downloads use, on loopback, for one repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pt"))


def hash_of(name, contents):
    if is_large(name):
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            do_GET = do_HEAD = lambda request: answer(request)

            def handle(self):
                with contextlib.suppress(ConnectionError):  # Its client may have been stopped.
                    super().handle()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


def reply(request, status, body=b"", headers=None, cut=None):
    request.send_response(status)
    for name, value in {"Content-Length": len(body), **(headers or {})}.items():
        request.send_header(name, str(value))
    request.end_headers()
    if request.command == "GET":
        request.wfile.write(body[:cut])


class MockHub:
    """Like the real one, it sends large files on to a second server."""

    def __init__(self, files):
        self.files = files
        self.commit = "a" * 40
        self.token = None  # If set, it is needed.
        self.status = None  # If set, the answer to everything.
        self.trouble = lambda path: None  # A status and headers to answer with instead.
        self.gated = False  # Then only the listing is open, without the hashes of large files.
        self.honours_ranges = True
        self.spoil = lambda name, body: body
        self.cut_at = lambda name, start: None  # How many bytes to send before hanging up.
        self.requests = 0
        self.downloads = []  # (name, first byte)
        self.storage_saw_token = False
        self.front, self.storage = Server(self._answer_front), Server(self._answer_storage)

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def downloaded(self):
        return sorted(name for name, _ in self.downloads)

    def _entry(self, name, contents):
        entry = {"type": "file", "path": name, "size": len(contents), "oid": hash_of("", contents)}
        if is_large(name):
            entry["lfs"] = {"oid": hash_of(name, contents), "size": len(contents), "pointerSize": 130}
            if self.gated:
                entry["lfs"]["oid"] = "*" * 64
        return entry

    def _answer_front(self, request):
        self.requests += 1
        path = unquote(urlsplit(request.path).path)
        name = path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")[2]
        if self.status:
            reply(request, self.status)
        elif trouble := self.trouble(path):
            reply(request, trouble[0], headers=trouble[1])
        elif self.gated and "/resolve/" in path:
            reply(request, 403)
        elif self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            reply(request, 401)
        elif path in (f"/api/models/{REPOSITORY}/revision/{ref}" for ref in ("main", "refs/pr/1")):
            reply(request, 200, json.dumps({"sha": self.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/tree/{self.commit}":
            reply(request, 200, json.dumps([self._entry(*file) for file in self.files.items()]).encode())
        elif name not in self.files:
            reply(request, 404)
        elif is_large(name) and request.command == "GET":
            reply(request, 302, headers={"Location": f"{self.storage.url}/{name}"})
        else:
            self._send(request, name)

    def _answer_storage(self, request):
        self.storage_saw_token |= "Authorization" in request.headers
        self._send(request, request.path[1:])

    def _send(self, request, name):
        contents = self.files[name]
        headers = {"ETag": f'"{hash_of(name, contents)}"', "X-Repo-Commit": self.commit}
        start = int(request.headers.get("Range", "bytes=0-")[6:-1]) if self.honours_ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(contents) - 1}/{len(contents)}"
        if request.command == "GET":
            self.downloads.append((name, start))
        body = self.spoil(name, contents)[start:]
        reply(request, 206 if start else 200, body, headers, self.cut_at(name, start))
