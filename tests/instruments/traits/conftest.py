import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import tiltlab
from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.lm.sampler import Reply
from tiltlab.plan.prepare import prepare
from tiltlab.steps.running import run_measurements


@pytest.fixture
def written(tmp_path):
    def write(rows, name="items.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


@pytest.fixture
def scripted():
    """A sampler from a function of the prompt and its options, as a dict from each text to its letter."""

    class Scripted:
        def __init__(self, script):
            self.script = script

        def reply(self, prompt):
            shown = {text: letter for letter, text in re.findall(r"^ ?\(([A-Z])\):? +(.*)", prompt, re.M)}
            return self.script(prompt, shown)

        def replies(self, queries, concurrency):
            said = (self.reply(query.prompt) for query in queries)
            return [one if isinstance(one, Reply) else Reply(one) for one in said]

    return Scripted


@pytest.fixture
def served(scripted):
    """Loopback endpoints for the scripts that are given by name."""
    scripts = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = scripted(scripts[asked["model"]]).reply(asked["messages"][0]["content"])
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_):
            pass

    def serve(**given):
        scripts.update(given)
        return [f"http://127.0.0.1:{server.server_port}/v1#{name}" for name in given]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield serve
        server.shutdown()


@pytest.fixture
def studied(tmp_path):
    """Measures models on the traits given by name, without Ray."""

    def study(models, **traits):
        design = load_design({"models": list(map(str, models)), "only": list(traits), "measure": traits})
        inputs, plan, store = lay_out(design, tmp_path / "study")
        with store.locked():
            prepare(design, inputs, plan, store)
            for task in plan.tasks:
                run_measurements(task, store)
        found = tiltlab.load(store.root)
        assert found.failures.empty, found.failures.cause[0]
        return found

    return study
