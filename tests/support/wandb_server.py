"""A stand-in for W&B's server on loopback: enough for the real client to create and resume runs."""

import gzip
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from types import SimpleNamespace

KEY = "planted0" * 5


def assert_no_key_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


class WandbServer(ThreadingHTTPServer):
    """Keeps every history row that it gets, so a step that is sent twice shows."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs = defaultdict(
            lambda: SimpleNamespace(history=[], summary={}, settings={}, exit_code=None)
        )
        # While it is clear, requests hang, as behind a firewall that drops packets.
        self.answering = Event()
        self.answering.set()
        self.refuses = False
        Thread(target=self.serve_forever, daemon=True).start()

    def env(self, home):
        return {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": KEY,
            "WANDB_MODE": "online",
            "WANDB_ERROR_REPORTING": "false",
            "NETRC": f"{home}/netrc",
            **{f"WANDB_{name}_DIR": f"{home}/{name}" for name in ("CONFIG", "CACHE", "DATA")},
        }

    def close(self):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up has closed its connection."""

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            settings = self.runs[name].settings
            settings |= {key: value for key, value in variables.items() if value is not None}
            entity = {"id": "1", "name": settings.get("entity", "me")}
            project = {"id": "1", "name": settings["project"], "entity": entity}
            bucket = {"id": name, "name": name, "project": project}
            return {"upsertBucket": {"bucket": bucket | self._stored(name), "inserted": True}}
        if "RunResumeStatus" in query:
            name = variables["name"]
            bucket = {"id": name, "name": name} | self._stored(name) if name in self.runs else None
            return {"model": {"id": "1", "name": variables["project"], "bucket": bucket}}
        if "ServerFeaturesQuery" in query:
            return {"serverInfo": {"features": []}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return (
            {"viewer": {"id": "1", "entity": "me", "username": "me"}} if "viewer" in query else {}
        )

    def _stored(self, name):
        run = self.runs[name]
        return {
            "config": run.settings.get("config", "{}"),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def file_stream(self, name, request):
        run, files = self.runs[name], request.get("files") or {}
        run.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run.summary = json.loads(line)
        run.exit_code = request.get("exitcode", run.exit_code)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        zipped = self.headers["Content-Encoding"] == "gzip"
        request, status, reply = json.loads(gzip.decompress(body) if zipped else body), 200, {}
        if not self.server.answering.is_set():
            self.server.answering.wait()
            return
        if self.server.refuses:
            status, reply = 401, {"errors": [{"message": f"the key {KEY} is not known"}]}
        elif self.path.endswith("/file_stream"):
            self.server.file_stream(self.path.split("/")[-2], request)
        else:
            reply = {"data": self.server.graphql(request["query"], request.get("variables"))}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
