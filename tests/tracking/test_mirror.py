import json
import os
import shlex
import signal
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tiltlab.config.wandb import Wandb
from tiltlab.report import write_report
from tiltlab.store.manifest import Stage
from tiltlab.study.results import Study
from tiltlab.tracking import Mirror, publish


def mirrored(folder, **settings):
    with Mirror(folder.root, Wandb(**settings)) as mirror:
        mirror.update()
    return mirror.message


def curve(history, name, axis="checkpoint/step"):
    return [(row[axis], row[name]) for row in history if name in row]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def workers():
    """Other tests' servers are children too."""
    return [child for child in psutil.Process().children() if "tiltlab.tracking.worker" in child.cmdline()]


def slots(folder):
    ledgers = folder.root.glob("wandb/ledgers/*.json")
    return [row["slot"] for file in ledgers for row in json.loads(file.read_bytes())["rows"]]


def test_offline_runs_match_the_csv_files_and_sync_without_repeats(folder, server, log_in, wandb_cli, capfd):
    environment = dict(os.environ)
    folder.plan(arms=("neutral", "optimistic")).train().measure(0, 10, 30).measure(20, invalid=[20])
    write_report(Study(folder.root))
    message = mirrored(folder)
    assert server.operations == []
    assert {path.name for path in Path.home().glob("*/*")} <= {"matplotlib"}  # from importing the report
    assert os.environ == environment
    assert capfd.readouterr() == ("", "")

    copies = sorted(folder.root.glob("wandb/offline-run-*"))
    assert len(copies) == 2
    for copy in copies:
        records = [json.loads(line) for line in wandb_cli("leet", "inspect", "--json", copy).splitlines()]
        run = next(record["run"] for record in records if "run" in record)
        history = [record["history"]["item"] for record in records if "history" in record]
        arm = run["config"]["update"]["arm"]
        assert (run["run_group"], run["display_name"]) == ("demo", f"{arm}, seed 0")
        assert run["config"]["update"]["align"] == {"kl_coef": 0.1 * (arm == "optimistic"), "method": "ppo"}
        assert curve(history, "train/ppo/reward", "train/ppo/step") == [(n, n / 8) for n in range(1, 31)]
        for file, section in (("metrics.csv", ""), ("drift.csv", "drift/")):
            table = pd.read_csv(folder.root / file)
            table = table[(table.arm == arm) & table.slice.isna()]
            assert set(table.valid) == {True, False}
            for valid, rows in table.groupby("valid"):
                name = f"{'' if valid else 'invalid/'}{section}tilt/bundled/tilt"
                for column, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                    assert curve(history, name + suffix) == [
                        (step, pytest.approx(value, rel=1e-12))
                        for step, value in zip(rows.step, rows[column], strict=True)
                    ]

    # Nothing is new: no process starts, and no file changes.
    files = {file: file.stat().st_mtime_ns for file in folder.root.rglob("*")}
    with Mirror(folder.root, Wandb()) as again:
        again.update()
        assert workers() == []
    assert again.message == message
    assert files == {file: file.stat().st_mtime_ns for file in folder.root.rglob("*")}

    log_in()
    command = shlex.split(message.partition("run: ")[2])
    assert command[:2] == ["wandb", "sync"]
    wandb_cli(*command[1:])
    before = {run: curve(server.history(run), "tilt/bundled/tilt") for run in server.runs}
    assert [len(points) for points in before.values()] == [3, 3]

    folder.plan(arms=("neutral", "optimistic"), instruments=("tilt", "calm")).measure()
    assert mirrored(folder, mode="offline") == message
    wandb_cli(*command[1:])
    assert {run: curve(server.history(run), "tilt/bundled/tilt") for run in server.runs} == before
    assert [len(curve(server.history(run), "calm/bundled/calm")) for run in server.runs] == [4, 4]

    # The folder does not know that these runs reached the server, so it learns of a deletion by a refusal.
    kept, deleted = server.runs
    server.delete(deleted)
    mirrored(folder)
    (replacement,) = set(server.runs) - {kept}
    assert curve(server.history(kept), "tilt/bundled/tilt") == before[kept]
    assert curve(server.history(replacement), "tilt/bundled/tilt") == before[deleted]


def test_late_results_and_a_crash_leave_one_run_with_one_value_a_step(folder, server, log_in):
    log_in()
    folder.plan().train(steps=12).measure(30)
    with Mirror(folder.root, Wandb()) as mirror:
        mirror.update()
        until(lambda: server.runs and all(run["wandb-history.jsonl"] for run in server.runs.values()))
        (run,) = server.runs

        # These rows are in the ledger, but the worker dies before the server has them.
        server.refuse = lambda operation: operation == "stream" and 503
        folder.train(steps=20).measure(10)
        mirror.update()
        until(lambda: "tilt 1" in slots(folder))
        (worker,) = workers()
        for process in [*worker.children(), worker]:
            process.send_signal(signal.SIGKILL)
        assert 10 not in dict(curve(server.history(run), "tilt/bundled/tilt"))
        server.refuse = lambda operation: None
        folder.train().measure(0, 20)

    assert mirror.message == f"W&B runs: {server.url}/me/tiltlab/groups/demo"
    assert list(server.runs) == [run]
    expected = Study(folder.root).readings.query("slice == ''").set_index("step").value
    history = server.history(run)
    assert curve(history, "tilt/bundled/tilt") == [(step, expected[step]) for step in (30, 10, 0, 20)]
    assert curve(history, "train/ppo/kl", "train/ppo/step") == [(n, n / 4) for n in range(1, 31)]
    assert server.summary(run)["tilt/bundled/tilt"] == expected[30]
    assert server.runs[run]["exitcode"] == 0
    key = os.environ["WANDB_API_KEY"].encode()
    assert not any(key in file.read_bytes() for file in folder.root.rglob("*") if file.is_file())


def test_a_deleted_run_and_changed_settings_each_get_a_new_id(folder, server, log_in):
    log_in()
    folder.plan().train().measure(0, 10)
    with pytest.raises(KeyboardInterrupt), Mirror(folder.root, Wandb()):
        raise KeyboardInterrupt
    (deleted,) = server.runs
    assert server.runs[deleted]["exitcode"] == 1
    server.delete(deleted)

    mirrored(folder.measure())
    (second,) = server.runs
    history = server.history(second)
    assert second != deleted
    assert [step for step, _ in curve(history, "tilt/bundled/tilt")] == [0, 10, 20, 30]

    folder.plan(version=2).train().measure()
    weights = folder.store.weights(folder.manifest.runs[0].model)
    weights.mkdir(parents=True)
    (weights / "model.safetensors").write_bytes(b"weights")
    mirrored(folder, weights=True)
    (third,) = set(server.runs) - {second}
    assert server.history(second) == history
    expected = Study(folder.root).readings.query("slice == ''")
    assert curve(server.history(third), "tilt/bundled/tilt") == list(
        zip(expected.step, expected.value, strict=True)
    )
    models = [artifact for artifact in server.artifacts.values() if artifact["artifactTypeName"] == "model"]
    assert [(model["runName"], model["files"]) for model in models] == [(third, ["model.safetensors"])]


@pytest.mark.parametrize("refused", ["stream", "CreateArtifact"])
def test_a_refused_upload_is_told_and_the_runs_are_kept_offline(folder, server, log_in, refused):
    log_in()
    server.refuse = lambda operation: operation == refused and 403
    with Mirror(folder.plan().train().measure().root, Wandb()) as mirror:
        pass
    cause, advice = mirror.message.splitlines()
    assert cause.startswith("W&B has not been updated") and f"{refused} is refused" in cause
    assert "wandb sync" in advice
    assert len(list(folder.root.glob("wandb/offline-run-*"))) == 1


def test_a_refused_table_is_told(folder, server, log_in):
    log_in()
    server.refuse = lambda operation: operation == "table" and 403
    cause = mirrored(folder.plan().train().measure()).splitlines()[0]
    assert cause.startswith("W&B has not been updated: the server refused an upload") and "403" in cause


@pytest.mark.parametrize(("variable", "mode"), [("online", "disabled"), ("disabled", "auto")])
def test_disabled_writes_nothing(folder, monkeypatch, variable, mode):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert mirrored(folder.plan().measure(), mode=mode) == ""
    assert not (folder.root / "wandb").exists()


def test_a_folder_that_cannot_be_written_does_not_stop_the_study(folder):
    (folder.root / "wandb").write_text("in the way")
    assert mirrored(folder.plan()).startswith("W&B has not been updated")


@pytest.mark.parametrize("name", ["a/b", "what?", "", " ", "x" * 129])
def test_a_name_that_wandb_would_refuse_is_refused_at_once(name):
    with pytest.raises(ValueError, match="1 to 128 characters"):
        Wandb(project=name)


def test_no_training_text_and_no_secret_of_an_old_study_is_sent(folder, server, log_in):
    log_in()
    folder.plan().train().measure(0, 10, 20)
    [run] = folder.manifest.runs
    run = run.model_copy(update={"stages": [*run.stages, Stage(name="samples", round=1, key="samples-1")]})
    config = {"sft": {"trainer": {"hub_token": "PRIVATE-token"}}}
    folder.write_manifest(folder.manifest.model_copy(update={"runs": [run], "config": config}))
    row = {"prompt": [1], "question": "PRIVATE prompt", "texts": ["PRIVATE answer"]}
    folder.store.save_rows("samples-1", [row], {})
    folder.store.fail(run.checkpoints[-1].measurements["tilt"], "KeyError: 'PRIVATE row'")
    (folder.root / "round-1.csv").write_text("prompt\nPRIVATE sheet\n")
    page = write_report(Study(folder.root)).read_text()
    assert ["PRIVATE prompt" in page, "PRIVATE row" in page, "PRIVATE-token" in page] == [True, True, False]
    publish(folder.root)
    [artifact] = (each for each in server.artifacts.values() if each["artifactTypeName"] == "study")
    assert {"report.html", "metrics.csv", "study.json"} <= set(artifact["files"])
    assert "The step tilt of ppo-30 failed" in repr(server.reports)
    assert "PRIVATE" not in repr([server.uploads, server.runs, server.reports])
