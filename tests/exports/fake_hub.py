"""As much of the Hugging Face hub as downloading a model needs, on the loopback interface."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPOSITORY = "studio/tiny-ltx"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # commit or branch -> (commit, files)
        self.requests = []
        self.downloads = []

    def push(self, folder):
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[commit] = self.revisions["main"] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        hub.requests.append(path)
        listing = re.fullmatch(f"/api/models/{REPOSITORY}(?:/revision/(.+))?", path)
        file = re.fullmatch(f"/{REPOSITORY}/resolve/([^/]+)/(.+)", path)
        match = listing or file
        commit, files = hub.revisions.get(match and (match[1] or "main"), (None, {}))
        if listing and commit:
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self._answer(200, json.dumps(info).encode())
        elif file and (name := file[2]) in files:
            if self.command == "GET":
                hub.downloads.append(name)
            # Like the real one: SHA-256 for large files, git's hash for the others.
            tag = (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(files[name])
            self._answer(200, files[name], {"ETag": f'"{tag.hexdigest()}"', "X-Repo-Commit": commit})
        else:
            self._answer(404, b"{}")

    do_HEAD = do_GET

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
