"""Stand-ins on loopback for the Hugging Face hub and for W&B."""

import base64
import gzip
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextmanager
def serving(handler, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def reply(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "Content-Type": "application/json", **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content * (self.command != "HEAD"))


class _Hub(_Handler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if match := re.fullmatch(r"/datasets/[^/]+/[^/]+/resolve/[^/]+/(.+)", path):
            return self._file(match[1])
        if match := re.fullmatch(r"/api/datasets/[^/]+/[^/]+/tree/[^/]+/?(.*)", path):
            return self.reply([self._entry(name) for name in files if name.startswith(match[1])])
        if path.endswith("paths-info/" + path.rpartition("/")[2]):
            asked = unquote(self.body().decode())
            return self.reply([self._entry(name) for name in files if name in asked])
        self.reply({"id": "/".join(path.split("/")[3:5]), "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]})

    do_HEAD = do_POST = do_GET

    def _entry(self, name):
        return {"type": "file", "path": name, "size": len(self.server.files[name]), "oid": COMMIT}

    def _file(self, name):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{abs(hash(name)):x}"'}
        if (content := self.server.files.get(name)) is None:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), int(span[2] or len(content)) + 1) if span else (0, len(content))
        if self.command == "GET":
            self.server.reached[name] = max(self.server.reached[name], stop)
        self.reply(content[start:stop], 206 if span else 200, headers)


def hub(files):
    """Every data set's name has these files. `reached` has how far each was read."""
    return serving(_Hub, files=files, reached=Counter())


class _ModelHub(_Handler):
    def do_GET(self):
        name = "/".join(urlsplit(self.path).path.split("/")[3:5])
        repository = self.server.repositories[name]
        siblings = [{"rfilename": each} for each in repository["files"]]
        self.reply({"id": name, "sha": COMMIT, "private": repository["private"], "siblings": siblings})

    def do_PUT(self):
        self.server.repositories["/".join(self.path.split("/")[3:5])]["private"] = (
            json.loads(self.body()).get("visibility") == "private"
        )
        self.reply({})

    def do_POST(self):
        path, body, repositories = urlsplit(self.path).path, self.body(), self.server.repositories
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            is_private = bool(asked.get("private")) or asked.get("visibility") == "private"
            status = 409 if name in repositories else 200
            repositories.setdefault(name, {"private": is_private, "files": {".gitattributes": b""}})
            return self.reply({"url": f"{self.server.url}/{name}"}, status)
        if "/preupload/" in path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if "/commit/" in path:
            name = "/".join(path.split("/")[3:5])
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    repositories[name]["files"][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del repositories[name]["files"][change["value"]["path"]]
            return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})
        self.reply({})


def model_hub(**repositories):
    """`repositories` has, for each name, whether it is `private` and its `files`."""
    return serving(_ModelHub, repositories=repositories)


class _Wandb(_Handler):
    def do_POST(self):
        request = json.loads(self.body() or "{}")
        self.server.requests.append((self.path, self.headers.get("Authorization"), request))
        project = {"id": "p", "name": "prunelab", "entity": {"id": "e", "name": "team"}}
        name = (request.get("variables") or {}).get("name") or "run"
        run = {"id": "r", "name": name, "displayName": name, "config": "{}", "project": project, "historyLineCount": 0}
        data = {
            "viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}},
            "serverInfo": {"features": [], "cliVersionInfo": {"max_cli_version": "99"}},
            "upsertBucket": {"bucket": run, "inserted": True},
            "model": {"id": "p", "bucket": None},
            "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
        }
        self.reply({"data": data} if self.path == "/graphql" else {"exitcode": None, "limits": {}})


def wandb_server():
    """`requests` has each one's path, authorisation and content."""
    return serving(_Wandb, requests=[])
