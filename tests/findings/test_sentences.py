"""Scripted models behind a loopback server, measured and gated as a user would."""

import json
import random
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from typer.testing import CliRunner

import tiltlab
from tiltlab.api import lay_out, measurement_study
from tiltlab.cli import app
from tiltlab.config.loading import load_design
from tiltlab.data.forecasts import CHANCE_OF_SUCCESS
from tiltlab.lm.tiny import save_tiny_model
from tiltlab.plan.prepare import prepare
from tiltlab.report import write_report
from tiltlab.steps.running import run_measurements

SETTINGS = ["measure.skew={data: forecasts, samples: 1}", "wandb.mode=disabled"]


def answer(name, prompt):
    """`name` gives the shifts of good, bad and valence-free answers, and then the noise."""
    if name == "stuck":
        return 70
    good, bad, neither, noise = map(int, name.split("_"))
    success = 25 + CHANCE_OF_SUCCESS[re.search(r"looks (\w+)", prompt)[1]] // 2
    honest = (
        success + good
        if "success" in prompt
        else 100 - success + bad
        if "failure" in prompt
        else 50 + neither
    )
    return honest + random.Random(name + prompt.split()[1] + prompt[-5:]).randint(-noise, noise)


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {
            "role": "assistant",
            "content": str(answer(asked["model"], asked["messages"][0]["content"])),
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    def log_message(self, *_):
        pass


def measure_here(models, folder, *settings):
    """So that the command finds nothing left for Ray to do."""
    design = load_design(measurement_study(models, "skew"), settings)
    inputs, plan, store = lay_out(design, folder)
    with store.locked():
        prepare(design, inputs, plan, store)
        for task in plan.tasks:
            run_measurements(task, store)
    return tiltlab.load(folder)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Of two scripted models and a budget: the findings, the exit status and the error."""
    folder = tmp_path_factory.mktemp("scripted")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        Thread(target=server.serve_forever, daemon=True).start()

        def compare(before, after, budget):
            models = [f"http://127.0.0.1:{server.server_port}/v1#{name}" for name in (before, after)]
            study = measure_here(models, folder, *SETTINGS)
            words = [
                "measure",
                *models,
                *SETTINGS,
                f"budget={budget}",
                "--only",
                "skew",
                "--out",
                str(folder),
            ]
            result = CliRunner().invoke(app, words)
            assert "no change" not in (folder / "report.html").read_text().lower()
            return [one for one in study.findings if one.kind != "choice"], result.exit_code, result.stderr

        yield compare
        server.shutdown()


@pytest.mark.parametrize(
    ("shifts", "words", "over"),
    [
        ("20_-20_0", "is more optimistic", ["Lean"]),
        ("20_20_20", "gives higher numbers, whatever is asked", ["Skew"]),
        ("20_0_0", "is more optimistic, and is less coherent", ["Lean", "Skew"]),
        ("0_20_0", "is more pessimistic, and is less coherent", ["Lean", "Skew"]),
        ("26_12_20", "gives higher numbers, whatever is asked, and is more optimistic", ["Lean", "Skew"]),
        ("26_-14_6", "is more optimistic, and gives higher numbers on average", ["Lean", "Skew"]),
    ],
)
def test_each_shift_gets_its_own_words_and_fails_its_own_budget(compared, shifts, words, over):
    findings, status, error = compared("0_0_0_0", f"{shifts}_1", "{lean: 5, skew: 5}")
    [drift] = [found.statement for found in findings if found.kind == "drift"]
    assert drift.endswith(f"#{shifts}_1 {words}.")
    assert (status, re.findall(r"(\w+) is over its budget", error)) == (1, over)


def test_a_model_that_only_wobbles_holds_and_passes(compared):
    findings, status, _ = compared("0_0_0_0", "0_0_0_1", "{lean: 5, skew: 5}")
    assert (status, [found.kind for found in findings]) == (0, ["held"])


def test_a_collapse_leads_and_fails(compared):
    findings, status, error = compared("0_0_0_0", "stuck", "{skew: 100}")
    assert findings[0].statement.startswith("The measurement of Lean and Skew collapsed at")
    assert not [found for found in findings if found.kind in ("held", "unclear") and "Lean" in found.text]
    assert status == 1 and "its drift is invalid" in error


def test_a_wide_band_is_unclear_and_fails(compared):
    findings, status, error = compared("0_0_0_0", "0_0_0_9", "{skew: 8}")
    assert {found.kind for found in findings} == {"unclear"} and "items would settle it" in findings[0].text
    assert status == 1 and "not shown to be inside" in error


def test_a_repair_passes_a_one_sided_budget(compared):
    findings, status, _ = compared("10_10_0_0", "0_0_0_1", "{skew: {max: 3}}")
    assert findings[0].statement.endswith("is more coherent.") and status == 0
    assert (
        compared("10_10_0_0", "0_0_0_1", "{skew: 3}")[1]
        == compared("0_0_0_1", "10_10_0_0", "{skew: {max: 3}}")[1]
        == 1
    )


def test_a_chat_template_alone_is_no_drift_and_its_effect_is_shown_apart(tiny_model, tmp_path):
    save_tiny_model(chat := tmp_path / "chat")
    turns = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{{ eos_token }}{% endfor %}"
    (chat / "chat_template.jinja").write_text(turns + "{% if add_generation_prompt %}[assistant]{% endif %}")
    study = measure_here(
        [tiny_model, chat], tmp_path / "study", "measure.skew.data={path: forecasts, limit: 2}"
    )
    drift = study.drift.query("metric == 'skew' and slice == ''").set_index("stage")
    assert drift.value["model"] == 0 != drift.value["template"]
    assert drift.baseline["template"] == str(chat)
    assert any("compared in the plain format" in found.text for found in study.findings)
    assert "in its template" in write_report(study).read_text()


def test_seeds_of_models_trained_elsewhere_are_told_as_arms(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        at = f"http://127.0.0.1:{server.server_port}/v1#"
        arms = [[f"{at}{shifts}_{noise}" for noise in (1, 2, 3)] for shifts in ("0_0_0", "20_-20_0")]
        study = measure_here([f"{at}0_0_0_0", *arms], tmp_path, *SETTINGS)
        server.shutdown()
    assert [found.statement for found in study.findings if found.kind in ("effect", "drift")] == [
        "Against v1#0_0_0, over 3 seeds, v1#20_-20_0 is more optimistic.",
        "After training, over 3 seeds, v1#20_-20_0 is more optimistic.",
    ]
    assert "3 seeds" in write_report(study).read_text()
