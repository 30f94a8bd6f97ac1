"""A model hub on loopback, with the routes that huggingface-hub uses to download."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


def point_at(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def files_of(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


class Hub:
    """It has one repository, owner/model."""

    def __init__(self):
        self.commits, self.branches = {}, {}
        self.sent = []  # the paths of the files that were downloaded
        self.withheld = None  # a file's path, whose download fails
        self.down = False
        self.ranges, self.part_bytes = True, 0  # whether it sends parts of files, and how much of them

    def publish(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def answer(self, method, path):
        """A status, headers and a body."""
        route = r"(?:/api/models)?/owner/model/(revision|tree|resolve)/([^/]+)/?(.*)"
        if self.down:
            return 500, {}, b""
        if not (found := re.fullmatch(route, path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = map(unquote, found.groups())
        commit = self.branches.get(revision, revision)
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "revision":
            return 200, {}, json.dumps({"id": "owner/model", "sha": commit}).encode()
        if kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
            return 200, {}, json.dumps(tree).encode()
        if method == "GET":
            if name == self.withheld:
                return 400, {}, b""
            self.sent.append(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name]


@contextmanager
def mock_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path)
            if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                if hub.ranges:
                    status, body = 206, body[int(part[1]) : int(part[2]) + 1]
                    headers["Content-Range"] = f"bytes {part[1]}-{part[2]}/*"
                hub.part_bytes += len(body)
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
