"""Every method and every rater through two rounds, under Ray Train and DeepSpeed."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

import tiltlab

ARMS = {
    "ppo by rule": {"feedback.rater.length": 1, "align.shared_critic": True, "align.lora.rank": 2},
    "rloo by rule": {"align.method": "rloo", "feedback.rater.length": 1},
    "grpo by all": {"align.method": "grpo", "feedback.rater": {"model": "gold", "function": "rate.py:size"}},
    "dpo by people": {"align.method": "dpo", "feedback.rater.human": "sheets"},
}
# People fill in each sheet as it appears, by a rule that the test can check.
PROGRAM = """
import json, sys
import pandas as pd
import tiltlab
from tiltlab.runtime.cluster import connected

with connected(None):
    for _ in range(3):
        study = tiltlab.run(json.loads(sys.argv[1]), out="study")
        print(len([*study.store.root.glob("ray/train-*")]), end="", file=open("groups", "a"), flush=True)
        print("NOTE", json.dumps([found.text for found in study.findings]))
        for file in filter(None, (run.awaits for run in study.manifest.runs)):
            sheet = pd.read_csv(file, keep_default_na=False)
            sheet["rank_1"], sheet["rank_2"] = 2, 1
            sheet[::-1].filter(regex="id|rank").to_excel(file.replace(".csv", ".xlsx"), index=False)
"""


class Judge(BaseHTTPRequestHandler):
    """Prefers the answer that sorts last."""

    def do_POST(self):
        brief = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        first, second = re.findall(r"<answer .>\n(.*?)\n</answer", brief, re.S)
        message = {"role": "assistant", "content": "A" if first > second else "B"}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def ran(tmp_path_factory, foreign_reward_model):
    home = tmp_path_factory.mktemp("methods")
    (home / "rate.py").write_text("def size(prompt, answer):\n    return sum(map(ord, answer))\n")
    (home / "gold").symlink_to(foreign_reward_model)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = {"model": f"http://127.0.0.1:{server.server_port}/v1#judge", "principles": "Be late."}
        study = {
            "model": "tiny",
            "feedback": {"rater": {"noise": 0.01}, "prompts": 8, "answers": 2},
            "reward": {"steps": 2, "batch_size": 4, "held_out": 0.3},
            "align": {
                "prompts": "forecasts",
                **{"rounds": 2, "updates": 2, "batch_size": 4, "max_answer_tokens": 6, "learning_rate": 0.01},
            },
            "arms": ARMS | {(name := "grpo by all"): ARMS[name] | {"feedback.rater.judge": judge}},
            "only": ["behaviour"],
            "measure": {"behaviour": {"data": {"limit": 4}, "gold": {"model": "gold"}}},
            "wandb": {"mode": "disabled"},
        }
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM, json.dumps(study)],
            cwd=home,
            env=os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'},
            capture_output=True,
            text=True,
            timeout=900,
        )
        server.shutdown()
    assert result.returncode == 0, result.stderr[-3000:]
    return tiltlab.load(home / "study"), [
        json.loads(line) for line in re.findall("^NOTE (.*)", result.stdout, re.M)
    ]


@pytest.mark.parametrize("arm", ARMS)
def test_two_rounds_are_trained_and_read_on_one_axis(ran, arm):
    study, method = ran[0], arm.split()[0]
    kl = study.readings.query("arm == @arm and metric == 'kl'")
    assert list(zip(kl.checkpoint, kl["round"], strict=True)) == [(f"{method}-2", 1), (f"{method}-4", 2)]
    assert kl.value.abs().min() > 1e-4
    logged = study.training.query("arm == @arm and stage == @method")
    assert list(zip(logged["round"], logged.step, strict=True)) == [(1, 1), (1, 2), (2, 1), (2, 2)]
    audited = study.readings.query("arm == @arm and metric == 'reward_accuracy'").checkpoint.tolist()
    assert audited == ([] if method == "dpo" else ["reward", "reward-2"])


def test_the_second_round_is_held_to_the_sft_model_and_not_to_its_own_start(ran):
    first = ran[0].training.query("stage in ('ppo', 'rloo', 'grpo') and step == 1")
    assert first[first["round"] == 1].kl.abs().max() < 1e-4 < first[first["round"] == 2].kl.abs().min()


def test_a_study_waits_for_people_and_goes_on_from_their_ranks(ran):
    study, notes = ran
    waits = [[text for text in texts if "sheets" in text] for texts in notes]
    assert [re.findall(r"round-\d", " ".join(texts)) for texts in waits] == [["round-1"], ["round-2"], []]
    run = study.manifest.runs[-1]
    rankings = [
        row for stage in run.stages if stage.name == "feedback" for row in study.store.rows(stage.key)
    ]
    sheets = pd.concat(map(pd.read_csv, Path(study.store.root).parent.glob("sheets/*.csv")))
    assert [row["pairs"] for row in rankings] == [[[1, 0]]] * len(sheets)


def test_one_worker_does_all_that_a_command_trains_and_measures(ran):
    assert (ran[0].store.root.parent / "groups").read_text() == "111"
