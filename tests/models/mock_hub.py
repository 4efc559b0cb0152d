"""A Hugging Face hub on loopback, with the routes and error headers that huggingface_hub uses."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_accepted_the_terms"
FAILURE_OFFSET = 1 << 19
_LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"(/cdn)?/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class MockHub(ThreadingHTTPServer):
    """Tests set the public attributes to make it misbehave."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by (repo, commit): the file on disk behind each name
        self.branches = {}  # by (repo, branch): a commit
        self.gated = set()  # repositories whose files need TOKEN
        self.hanging_routes = set()  # "api" or "resolve": these never answer
        self.failing = set()  # names whose download breaks off after the header, and cannot resume
        self.refusals = Counter()  # by route: this many requests get 429
        self.ignores_ranges = False
        self.requests, self.ranges = [], []
        self.bytes_sent = Counter()  # by name
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def upload(self, repo, files, branch="main"):
        """Makes a commit that adds or replaces `files`; None deletes one. Returns its hash."""
        before = self.commits.get((repo, self.branches.get((repo, branch))), {})
        commit = hashlib.sha1(f"commit {len(self.commits)}".encode()).hexdigest()
        self.commits[repo, commit] = {n: Path(f) for n, f in (before | files).items() if f}
        self.branches[repo, branch] = commit
        return commit

    def stop(self):
        """From now on, connections are refused."""
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()


def _checksum(file):
    """Each file on disk has its own contents, so its path stands for them unless it is marked."""
    return hashlib.sha256(file.read_bytes() if file.stem == "hashed" else bytes(file)).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        listing = _LISTING.fullmatch(path)
        if not (match := listing or _FILE.fullmatch(path)):
            return self._reply(404)
        repo, revision = match["repo"], unquote(match["revision"] or "main")
        route, name = ("api", None) if listing else ("resolve", unquote(match["name"]))
        if route in hub.hanging_routes:
            return hub.stopped.wait()
        if hub.refusals[route] > 0:
            hub.refusals[route] -= 1
            return self._reply(429, {"Retry-After": 1})
        if (repo, "main") not in hub.branches:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get((repo, revision), revision)
        if (files := hub.commits.get((repo, commit))) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            return self._list_tree(files) if "/tree/" in path else self._list(repo, commit, files)
        if path.startswith("/cdn/"):
            return self._send_file(name, files[name])
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            return self._reply(302, {"Location": f"{hub.url}/cdn{path}"})
        facts = {"X-Repo-Commit": commit, "ETag": f'"{_checksum(files[name])}"'}
        return self._reply(200, facts | {"Content-Length": files[name].stat().st_size})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _list(self, repo, commit, files):
        siblings = []
        for name, file in files.items():
            size = file.stat().st_size
            lfs = {"size": size, "sha256": _checksum(file), "pointerSize": 135}
            siblings.append({"rfilename": name, "size": size, "lfs": lfs})
        self._send_json({"id": repo, "sha": commit, "siblings": siblings})

    def _list_tree(self, files):
        self._send_json(
            [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": _checksum(file)}
                for name, file in files.items()
            ]
        )

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self._reply(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def _send_file(self, name, file):
        hub, size = self.server, file.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        hub.ranges.append(self.headers["Range"])
        if asked and name in hub.failing:
            return self._reply(403)
        start, end, status, headers = 0, size, 200, {}
        if asked and not hub.ignores_ranges:
            start, end = int(asked[1]), min(size, int(asked[2] or size) + 1)
            if start >= size:
                return self._reply(416)
            status, headers = 206, {"Content-Range": f"bytes {start}-{end - 1}/{size}"}
        self._reply(status, headers | {"Content-Length": end - start})
        with file.open("rb") as contents, suppress(ConnectionError):
            contents.seek(start)
            left = min(end, FAILURE_OFFSET) if name in hub.failing else end - start
            while left and (chunk := contents.read(min(left, 1 << 18))):
                hub.bytes_sent[name] += len(chunk)
                self.wfile.write(chunk)
                left -= len(chunk)
        return None

    def _reply(self, status, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
