"""Provides a loopback server that speaks enough HTTP and GCS for the real clients, and misbehaves on request."""

import base64
import contextlib
import gzip
import itertools
import json
import re
import threading
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import google_crc32c

BUCKET, PAGE = "bucket", 2


class Server(ThreadingHTTPServer):
    """Serves a folder, both as it is and as the bucket."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.uploads, self.stopped = [], {}, threading.Event()
        self.token, self.missing = None, 404
        self.authorizations, self.sessions, self._faults = [], {}, []

    def fail(self, pattern, *faults):
        """Each of the next requests whose method and name match gets the next fault. The last may be endless."""
        self._faults.append((pattern, itertools.chain(*(f if hasattr(f, "__next__") else [f] for f in faults))))

    def next_fault(self, request):
        return next((next(faults, None) for pattern, faults in self._faults if re.search(pattern, request)), None)

    def handle_error(self, *_):
        """Ignores the error, because clients are expected to hang up on a misbehaving server."""


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    piece_bytes = None
    """If it is set, the body goes out in pieces of this size, twenty a second."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        query, path = parse_qs(url.query), unquote(url.path)
        name = re.sub(rf"^(/download)?/storage/v1/b/{BUCKET}(/o)?", "", path).lstrip("/")
        if path.startswith("/storage") and not name:
            return self.list(query) if path.endswith("/o") else self.json({"name": BUCKET})
        is_metadata = path.startswith("/storage")
        fault = self.begin("HEAD" if is_metadata else "GET", name)
        if isinstance(fault, int):
            return self.send(fault, b"{}", {"Retry-After": "0"})
        if isinstance(fault, str) and fault.startswith("http"):
            return self.send(302, b"", {"Location": fault + self.path})
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.send(401, b"{}")
        if not (self.server.folder / name).is_file():
            return self.send(self.server.missing, b"{}")
        return (
            self.json(self.metadata(name))
            if is_metadata
            else self.file((self.server.folder / name).read_bytes(), fault)
        )

    def do_POST(self):
        query, body = parse_qs(urlsplit(self.path).query), self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/token":
            status = self.begin("POST", "token") or 200
            return self.send(status, json.dumps({"access_token": "issued", "error": "invalid_grant"}).encode())
        if query["uploadType"] == ["resumable"]:
            self.begin("POST", name := json.loads(body)["name"])
            self.server.sessions[name] = b""
            return self.send(200, b"", {"Location": f"{self.server.url}/{name}"})
        message = BytesParser().parsebytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
        delimiter = b"\r\n--" + message.get_boundary().encode()
        fields, content = (part.partition(b"\r\n\r\n")[2] for part in body.split(delimiter)[:2])
        fields = json.loads(fields)
        fault, file = self.begin("POST", fields["name"]), self.server.folder / fields["name"]
        if isinstance(fault, int):
            return self.send(fault, b"{}")
        is_refused = query.get("ifGenerationMatch") == ["0"] and (file.exists() or fault == "raced")
        if not is_refused or fault == "raced":
            file.parent.mkdir(parents=True, exist_ok=True)
            (private := file.with_name(f".{threading.get_ident()}")).write_bytes(content)
            private.rename(file)
            self.server.uploads[fields["name"]] = fields
        return self.send(412, b"{}") if is_refused else self.json(self.metadata(fields["name"]) | fields)

    def do_PUT(self):
        """Takes one chunk of a resumable upload."""
        name, chunk = self.path[1:], self.rfile.read(int(self.headers["Content-Length"]))
        start, _, size = map(int, re.findall(r"\d+", self.headers["Content-Range"]))
        fault = self.begin("PUT", f"{name}#{start}")
        if isinstance(fault, int) or fault == "cut":
            return fault == "cut" or self.send(fault, b"{}")
        kept = chunk[: len(chunk) // 2] if fault == "half" else chunk
        content = self.server.sessions[name] = self.server.sessions[name][:start] + kept
        if len(content) < size:
            return self.send(308, b"", {"Range": f"bytes=0-{len(content) - 1}"})
        (file := self.server.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        return self.json(self.metadata(name) | {"crc32c": checksum})

    def begin(self, method, name):
        self.server.requests.append((method, name, self.headers["Range"]))
        self.server.authorizations.append(self.headers["Authorization"])
        fault = self.server.next_fault(f"{method} {name}")
        if fault == "silent":
            self.server.stopped.wait()
        if fault == "slow headers":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nServer: ")
            while not self.server.stopped.wait(0.05):
                self.wfile.write(b"x")
        if fault in ("slow body", "steady"):
            self.piece_bytes = 1 if fault == "slow body" else 2**16
        return fault

    def metadata(self, name):
        return {"name": name, "bucket": BUCKET, "size": str((self.server.folder / name).stat().st_size)}

    def list(self, query):
        prefix, start = query["prefix"][0], int(query.get("pageToken", [0])[0])
        self.begin("LIST", f"{prefix}#{start}")
        folder = self.server.folder
        names = sorted(path.relative_to(folder).as_posix() for path in (folder / prefix).rglob("*.json"))
        more = {"nextPageToken": str(start + PAGE)} if start + PAGE < len(names) else {}
        self.json({"items": [self.metadata(name) for name in names[start : start + PAGE]]} | more)

    def file(self, content, fault):
        asked = re.match(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and fault != "no range" else 0
        start = start // 2 if fault == "wrong range" else start
        body, headers = content[start:], {}
        if asked and fault != "no range":
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault == "gzip":
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if fault not in ("cut", "stall", "endless", "drip"):
            return self.send(206 if "Content-Range" in headers else 200, body, headers)
        self.send_response(206 if "Content-Range" in headers else 200)
        for header in (headers | ({} if fault in ("endless", "drip") else {"Content-Length": len(body)})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        while fault != "cut" and not self.server.stopped.wait(0.05 if fault == "drip" else 0.001):
            self.wfile.write({"endless": bytes(2**18), "drip": b" ", "stall": b""}[fault])
        return None

    def json(self, document):
        self.send(200, json.dumps(document).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if not self.piece_bytes:
            self.wfile.write(body)
            return
        for start in range(0, len(body), self.piece_bytes):
            if self.server.stopped.wait(0.05):
                return
            self.wfile.write(body[start : start + self.piece_bytes])
