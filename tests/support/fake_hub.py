"""A hub on loopback, for what the real one cannot be made to do: gates, faults and new commits."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.mock_server import in_background


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # for each repository, oldest first
        self.tokens = {}  # for each gated repository
        self.faults = {}  # for a file's name, how many of its downloads fail
        self.busy = 0  # how many requests for a model's info get a 429
        self.branches = {}  # the commit of each, where `main` is by default the newest
        self.barriers = {}  # for a file's name, what each of its downloads waits at
        self.downloads = []  # the names of files that were sent whole

    def push(self, repo, folder):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits.setdefault(repo, {})[commit] = files
        return commit


def hub_running():
    return in_background(Hub())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.path.partition("?")[0]
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision = (info or file).group(1, 2) if info or file else (None, None)
        if repo not in self.server.commits:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commits = self.server.commits[repo]
        if info and self.server.busy:
            self.server.busy -= 1
            return self.answer(429, {"Retry-After": 7})
        commit = ({"main": list(commits)[-1]} | self.server.branches).get(
            revision or "main", revision
        )
        if commit not in commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if info:  # the real hub lists a gated repository's files to anyone
            siblings = [{"rfilename": name} for name in commits[commit]]
            return self.answer(
                200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            )
        token = self.server.tokens.get(repo)
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        return self.send_file(file[3], commits[commit][file[3]], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.answer(206, headers, data[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET" and self.server.faults.get(name):
            self.server.faults[name] -= 1
            return self.answer(507, {})
        if self.command == "GET" and name in self.server.barriers:
            self.server.barriers[name].wait()
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(200, headers, data)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
