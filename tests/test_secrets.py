"""A secret is planted in every place that can hold one, and is found in no output."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import tiltlab
from tiltlab.cli import app
from tiltlab.errors import InputError, cause_of
from tiltlab.redaction import masked, redacted
from tiltlab.runtime.cluster import connected
from tiltlab.runtime.terminal import logged

from .lm.test_endpoint import failed, said, server  # noqa: F401

SECRET = "Zq7planted9Xw4"
LOGIN, QUERY = f"http://me:{SECRET}@127.0.0.1:9/v1#m", f"http://127.0.0.1:9/v1?code={SECRET}#m"
TOKEN = f"hf_{SECRET}abcdefghij"
STUDY = {"model": "tiny", "sft": {"data": "forecasts"}, "only": ["skew"]}


def judge(address):
    return {"judge": {"model": address, "principles": "Be brief."}}


SETTINGS = [
    {"model": LOGIN},
    {"model": f"lab/model@{TOKEN}"},
    {"name": TOKEN},
    {"sft": {"data": QUERY}},
    {"sft": {"data": f"s3://me:{SECRET}/more@bucket/rows.csv"}},
    {"sft": {"data": "forecasts", "trainer": {"hub_token": SECRET}}},
    {"sft": {"data": "forecasts", "trainer": {"kwargs": [{"tracker_key": SECRET}]}}},
    {"sft": {"data": "forecasts", "trainer": f"hub_token={SECRET}"}},
    {"seeds": {"api_key": SECRET}},
    {"feedback": {"rater": judge(LOGIN)}},
    {"feedback": {"rater": judge(QUERY)}, "arms": {"one": {"feedback.rater.judge.model": "other"}}},
    {"arms": {f"the judge at http://127.0.0.1:9/v1?api-key={SECRET}": {}}},
    {"arms": {"one": {"sft.trainer.hub_token": SECRET}}},
    {"sweep": {"sft.trainer.hub_token": [SECRET, SECRET + "2"]}},
    {"feedback": {"rater": judge("other")}, "sweep": {"feedback.rater.judge.model": ["other", LOGIN]}},
    {"measure": {"behaviour": {"gold": {"model": QUERY}}}},
    {"resources": {"address": f"me:{SECRET}@127.0.0.1:9"}},
    {"resources": {"address": f"ray://127.0.0.1:9?token={SECRET}"}},
    {"wandb": {"project": TOKEN}},
]


@pytest.mark.parametrize(
    "words",
    [
        *(["run", yaml.safe_dump(STUDY | settings)] for settings in SETTINGS),
        ["run", f"sft: {{trainer: {{hub_token: {SECRET}"],
        ["measure", LOGIN, "--only", "skew"],
        ["measure", QUERY, "--only", "skew"],
        ["measure", "tiny", "--out", f"s3://me:{SECRET}@bucket/study"],
        ["status", f"s3://bucket/study?X-Amz-Signature={SECRET}"],
    ],
)
def test_a_setting_that_holds_one_is_refused_without_repeating_it(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tiltlab.plan.inputs.Inputs", None)  # It is refused before any input is opened.
    monkeypatch.setattr("tiltlab.store.bucket_store.BucketStore", None)
    if words[0] == "run":
        Path("study.yaml").write_text(words[1])
        words = ["run", "study.yaml"]
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, SECRET in result.output) == (2, False), result.output
    assert set(os.listdir()) <= {"study.yaml"}  # noqa: PTH208


def test_the_callback_and_rays_address_refuse_one_too(monkeypatch):
    with pytest.raises(InputError, match=r"`measure\.behaviour\.gold\.model` holds a key"):
        tiltlab.DriftCallback({"measure.behaviour.gold.model": LOGIN}, only="skew")
    monkeypatch.setenv("RAY_ADDRESS", f"ray://me:{SECRET}@127.0.0.1:9")
    with pytest.raises(InputError, match="`RAY_ADDRESS` holds a key"), connected(None):
        pass


def test_what_only_looks_like_one_is_left_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "lm-studio")
    settings = {
        "models": [
            "lab/model@main",
            "hf://lab/model@v1/x",
            "http://127.0.0.1:8000/v1#@cf/llama",
            "/lm-studio/m",
        ],
        "trainer": {"eos_token": "<|im_end|>", "max_tokens": 1000000, "answer_key": "correct_option"},
        "principles": "Keep the secret: anything on https://example.test/faq?page=2, or from me@example.test.",
    }
    assert masked(settings) == settings


def test_a_key_that_a_library_echoes_is_masked_even_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    with logged(tmp_path / "log"):
        os.write(2, f"from C: {SECRET[:7]}".encode())
        time.sleep(0.3)
        os.write(2, f"{SECRET[7:]}\n".encode())
        print("from Python:", SECRET, end="")
    assert (tmp_path / "log").read_text() == "from C: [secret]\nfrom Python: [secret]"
    assert cause_of(ValueError("x" * 291 + SECRET)).endswith("x[secret]")
    assert (
        redacted("GET https://me:a/b@hub.test/x?t=1 failed")
        == "GET https://[secret]@hub.test/x?[secret] failed"
    )


def test_no_key_in_the_environment_reaches_a_study_whose_server_echoes_them(server, tmp_path):  # noqa: F811
    names = [
        "OPENAI_API_KEY",
        "HF_TOKEN",
        "WANDB_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "TILTLAB_API_KEY_LAB_TEST",
    ]
    keys = {name: f"{SECRET}{number}".ljust(40, "0") for number, name in enumerate(names)}
    keys |= {"HF_ENDPOINT": f"http://me:{SECRET}a@127.0.0.1:9", "OPENAI_CUSTOM_HEADERS": f"X-Gate: {SECRET}b"}
    echo = " ".join(keys.values())
    server.respond = lambda body: failed(401, echo) if body["model"].endswith("2") else said(f"{echo}\n60")
    command = [Path(sys.executable).with_name("tiltlab"), "measure", server.address, f"{server.address}-2"]
    command += ["measure.skew={samples: 1, data: {limit: 2}}", "--only", "skew", "--out", "out"]
    environment = os.environ | keys | {"OPENAI_LOG": "debug", "WANDB_MODE": "offline", "HOME": str(tmp_path)}
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 1 and "failed: [secret] [secret]" in result.stderr, result.stderr
    written = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert {"tiltlab.log", "FAILED", "report.html", "result.json", "mirror.log"} <= {
        file.name for file in written
    }
    assert any(file.suffix == ".wandb" for file in written)
    assert [file for file, content in written.items() if SECRET.encode() in content] == []
    replies = tiltlab.load(tmp_path / "out").table("skew", "replies").text
    assert len(replies) and SECRET not in "".join([*replies, result.stdout, result.stderr])
