"""A stand-in for the Hugging Face Hub on loopback, which serves data sets to the real client."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # The files by data set and revision, and the token that a private data set needs.
        self.commits, self.tokens, self.requests = {}, {}, []

    def push(self, name, files):
        """Makes these texts, by path, the data set's newest commit, and returns its hash."""
        commit = hashlib.sha1(json.dumps([name, files]).encode()).hexdigest()
        self.commits[name, "main"] = self.commits[name, commit] = (commit, files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, action, revision, path = _ROUTE.match(unquote(urlsplit(self.path).path)).groups()
        token = self.server.tokens.get(name)
        allowed = not token or self.headers["Authorization"] == f"Bearer {token}"
        if (name, "main") not in self.server.commits or not allowed:
            return self._reply(401, error="RepoNotFound")
        if (name, revision or "main") not in self.server.commits:
            return self._reply(404, error="RevisionNotFound")
        commit, files = self.server.commits[name, revision or "main"]
        listing = [
            {"type": "file", "path": each, "size": len(text.encode()), "oid": _hash(text)}
            for each, text in files.items()
        ]
        if action == "resolve" and path in files:
            return self._reply(200, files[path], commit)
        if action == "tree" and not path:
            return self._reply(200, json.dumps(listing))
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self._reply(200, json.dumps([e for e in listing if e["path"] in asked["paths"]]))
        if action in (None, "revision"):
            return self._reply(200, json.dumps({"id": name, "sha": commit}))
        return self._reply(404, commit=commit, error="EntryNotFound")

    do_HEAD = do_POST = do_GET

    def _reply(self, status, text="", commit="", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(text.encode()))
        for name, value in {"ETag": _hash(text), "X-Repo-Commit": commit}.items():
            self.send_header(name, value)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _hash(text):
    return hashlib.sha1(text.encode()).hexdigest()


@contextmanager
def stand_in_hub(patch, folder):
    """Points this process's client at a new stand-in and at empty caches, and nowhere else."""
    from datasets import config
    from huggingface_hub import HfFileSystem, constants

    with StandInHub() as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        datasets = config.HUB_DATASETS_URL.replace(config.HF_ENDPOINT, hub.url)
        for module, values in {
            constants: {
                "ENDPOINT": hub.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": files,
                "HF_HUB_DISABLE_TELEMETRY": True,
                "HF_HUB_CACHE": str(folder / "hub"),
                "HF_HUB_OFFLINE": False,
                "HF_TOKEN_PATH": str(folder / "token"),
            },
            config: {
                "HF_ENDPOINT": hub.url,
                "HUB_DATASETS_URL": datasets,
                "HF_DATASETS_CACHE": folder / "datasets",
                "DOWNLOADED_DATASETS_PATH": folder / "downloads",
                "HF_HUB_OFFLINE": False,
                # These two would call other hosts.
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
        }.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        patch.delenv("HF_TOKEN", raising=False)
        HfFileSystem.clear_instance_cache()
        try:
            yield hub
        finally:
            hub.shutdown()
