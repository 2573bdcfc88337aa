"""A stand-in for the W&B server, on loopback, and study folders to mirror into it."""

import base64
import gzip
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
import pytest

from tiltlab.instruments.base import Measurement, reading
from tiltlab.stats import Bootstrap

from ..planted import PlantedFolder

KEY = "0123456789abcdef" * 2 + "01234567"


class Refusal(Exception):
    """An HTTP status and a message."""


class Server(ThreadingHTTPServer):
    """Keeps what the real client sends. A method that is named after a GraphQL operation answers it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.reports, self.tokens = {}, set(), {}, defaultdict(list)
        self.artifacts, self.uploads, self.operations = {}, {}, []
        self.refuse = lambda operation: None

    def history(self, run_id):
        lines = self.runs[run_id]["wandb-history.jsonl"]
        assert sorted(lines) == list(range(len(lines)))
        return [json.loads(lines[offset]) for offset in range(len(lines))]

    def summary(self, run_id):
        return json.loads(self.runs[run_id]["wandb-summary.json"].get(0, "{}"))

    def delete(self, run_id):
        self.deleted.add(run_id)
        del self.runs[run_id]

    def stream(self, run_id, body):
        if run_id in self.deleted:
            raise Refusal(404, "run not found")
        run = self.runs[run_id]
        for name, chunk in body.get("files", {}).items():
            for offset, line in enumerate(chunk["content"], 0 if "summary" in name else chunk["offset"]):
                run[name][offset] = line
        if body.get("complete"):
            run["exitcode"] = body["exitcode"]
        return {"exitcode": None, "limits": {}}

    def _link(self, name):
        return f"{self.url}/upload/{quote(name)}"

    def Viewer(self, **_):
        teams = {"edges": []}
        return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": teams}}

    GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self, **_):
        return {"serverInfo": {"features": []}}

    def RunResumeStatus(self, name, project, **_):
        bucket = None
        if name in self.runs:
            history = self.history(name)
            bucket = {
                "id": name,
                "name": name,
                "summaryMetrics": json.dumps(self.summary(name)),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "historyLineCount": len(history),
                "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
                "eventsTail": "[]",
                "config": self.runs[name]["config"],
                "tags": [],
                "wandbConfig": '{"t": 1}',
            }
        return {"model": {"id": "1", "name": project, "entity": {"id": "1", "name": "me"}, "bucket": bucket}}

    def UpsertBucket(self, **given):
        name = given.get("name") or given["id"]
        if name in self.deleted:
            raise Refusal(410, f"run {name} was previously created and deleted; try a new run id")
        run = self.runs.setdefault(name, defaultdict(dict))
        run |= {field: value for field, value in given.items() if value}
        project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": run["entity"] or "me"}}
        bucket = {"id": name, "name": name, "displayName": run["displayName"], "project": project}
        return {"upsertBucket": {"bucket": bucket}}

    def CreateRunFiles(self, run, files, **_):
        links = [{"name": name, "uploadUrl": self._link(f"{run}/{name}")} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": links}}

    def CreateArtifact(self, input):
        name = f"{input['artifactCollectionName']}:{input['digest']}"
        artifact = self.artifacts.setdefault(name, {"state": "PENDING", "files": []} | input)
        created = {"id": name, "state": artifact["state"], "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": created}}

    def CreateArtifactManifest(self, artifactID, **_):
        file = {"id": "1", "uploadUrl": self._link(f"{artifactID}.manifest"), "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": artifactID, "file": file}}}

    def CreateArtifactFiles(self, input):
        edges = []
        for file in input["artifactFiles"]:
            self.artifacts[file["artifactID"]]["files"].append(file["name"])
            link = self._link(f"{file['artifactID']}/{file['name']}")
            edges.append({"node": {"uploadUrl": link, "uploadHeaders": [], "artifact": {"id": "1"}}})
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, artifactID):
        self.artifacts[artifactID]["state"] = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": artifactID, "digest": "1"}}}

    def GetProjects(self, **_):
        names = {run["project"] for run in self.runs.values()}
        fields = {"__typename": "Project", "id": "1", "entityName": "me", "createdAt": "2026-01-01T00:00:00"}
        edges = [{"node": fields | {"name": name, "isBenchmark": False, "user": None}} for name in names]
        page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
        return {"models": {"pageInfo": page, "edges": edges}}

    def ProjectInternalId(self, **_):
        return {"project": {"id": "1", "internalId": "1"}}

    def upsertView(self, id, entityName, projectName, **view):
        if id and id not in self.reports:
            raise Refusal(404, "view not found")
        id = id or base64.b64encode(f"View:{len(self.operations)}".encode()).decode()
        project = {"id": "1", "name": projectName, "entityName": entityName}
        self.reports[id] = view | {"id": id, "project": project}
        return {"upsertView": {"view": self.reports[id]}}

    def SpecificReport(self, reportId):
        return {"view": self.reports.get(reportId)}

    def ViewAccessTokens(self, reportId):
        return {"view": {"accessTokens": self.tokens[reportId]}}

    def createAccessToken(self, viewId, projects):
        scope = [{"entityName": each["entityName"], "name": each["projectName"]} for each in projects]
        token = {"token": f"secret{len(self.operations)}", "type": "PUBLIC", "projects": scope}
        self.tokens[viewId].append(token)
        return {"createAccessToken": {"accessToken": token}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        streaming = self.path.endswith("/file_stream")
        operation = "stream" if streaming else re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        self.server.operations.append(operation)
        try:
            if self.headers["Authorization"] != f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}":
                raise Refusal(401, "user is not logged in")
            if status := self.server.refuse(operation):
                raise Refusal(status, f"{operation} is refused")
            if streaming:
                self._reply(200, self.server.stream(self.path.split("/")[-2], body))
            else:
                answer = getattr(self.server, operation, lambda **_: {"project": None})
                self._reply(200, {"data": answer(**body.get("variables") or {})})
        except Refusal as refusal:
            self._reply(refusal.args[0], {"errors": [{"message": refusal.args[1]}]})

    def do_PUT(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = unquote(self.path.removeprefix("/upload/"))
        if status := self.server.refuse(
            "table" if name.endswith(".table.json") and "/media/" in name else "file"
        ):
            return self._reply(status, {})
        self.server.uploads[name] = content
        return self._reply(200, {})

    def _reply(self, status, answer):
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test here starts logged out, with an empty home, and with this as the only server it knows."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_", "NETRC")):
            monkeypatch.delenv(name)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        (tmp_path / "home").mkdir()
        monkeypatch.chdir(tmp_path / "home")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
        yield server
        server.shutdown()


@pytest.fixture
def log_in(monkeypatch):
    return lambda key=KEY: monkeypatch.setenv("WANDB_API_KEY", key)


@pytest.fixture
def wandb_cli():
    def call(*arguments):
        command = [Path(sys.executable).with_name("wandb"), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    return call


class Folder(PlantedFolder):
    """A study that a test carries out by hand. Tilt is the step times the arm's place, plus noise."""

    def plan(self, arms=("neutral",), instruments=("tilt",), version=1, name="demo", wandb=None):
        settings = {arm: {"align.kl_coef": place / 10} for place, arm in enumerate(arms)}
        headlines = {instrument: {instrument: instrument.title()} for instrument in instruments}
        config = {"align": {"kl_coef": 0.05, "method": "ppo"}, "wandb": wandb or {}}
        about = {"name": name, "config": config, "versions": {}, "data": []}
        return self.write_plan(settings, [0], (10, 20, 30), headlines, base=False, version=version, **about)

    def train(self, steps=30):
        logged = [{"step": step, "reward": step / 8, "kl": step / 4} for step in range(1, steps + 1)]
        return self.write_training(logged, finished=steps == 30)

    def measure(self, *steps, invalid=(), dataset="bundled"):
        bootstrap = Bootstrap(range(12), draws=50)

        def measure(run, at, instrument):
            if steps and at.step not in steps:
                return None
            noise = np.random.default_rng(list(at.measurements[instrument].encode())).normal(size=12)
            values = self.manifest.runs.index(run) * at.step + noise
            about = {"dataset": dataset, "valid": at.step not in invalid}
            readings = [
                reading(instrument, bootstrap.mean(values), bootstrap, **about),
                reading(instrument, bootstrap.mean(values**2), bootstrap, slice="jobs", **about),
            ]
            items = pd.DataFrame({"text": ["=1+1 <b>", "天气", None] * 4, "value": values})
            return Measurement(pd.DataFrame(readings), {"items": items})

        return self.write_measurements(measure)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "my study")
