import json

import pandas as pd
import pytest

from tiltlab.config.wandb import Wandb
from tiltlab.errors import InputError, RunError
from tiltlab.report import write_report
from tiltlab.report.story import story
from tiltlab.study.results import Study
from tiltlab.tracking import Mirror, publish


def nodes(tree):
    """Every object in a JSON tree."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes(child)


def checked_spec(server, study):
    """The one report's panels, after checking its findings, its runs and every key that it names."""
    (report,) = server.reports.values()
    spec = json.loads(report["spec"])
    assert {finding.text for finding in study.findings} <= {node.get("text") for node in nodes(spec)}
    rows = [row for run in server.runs for row in server.history(run)]
    summaries = {name for run in server.runs for name in server.summary(run)}
    told, texts = (
        story(study, training_text=False),
        [node["text"] for node in nodes(spec) if node.get("text")],
    )
    assert texts[: 1 + len(told.conclusion)] == [told.subject, *told.conclusion]
    headings = [block["children"][0]["text"] for block in spec["blocks"] if block.get("level") == 1]
    assert headings == [*(section.title for section in told.sections), "Data"]
    tables = [node["content"] for node in nodes(spec) if node.get("type") == "markdown-block"]
    assert r"\<b\>乐观\<\/b\>" in tables[0] and not any("<b>" in table for table in tables)
    panels = []
    for grid in (block["metadata"] for block in nodes(spec) if block.get("type") == "panel-grid"):
        (chosen,) = (node for node in nodes(grid["runSets"]) if node.get("op") == "IN")
        assert chosen["key"] == {"section": "run", "name": "name"}
        assert sorted(chosen["value"]) == sorted(server.runs)
        panels += grid["panelBankSectionConfig"]["panels"]
    for config in (panel["config"] for panel in panels):
        for name in config.get("metrics", []):
            assert any(name in row and config["xAxis"] in row for row in rows), name
        for column in config.get("columns", []):
            section, _, name = column["accessor"].partition(":")
            if section == "summary":
                assert name in summaries
            for run in server.runs.values() if section == "config" else []:
                value = json.loads(run["config"])
                for part in name.split("."):
                    value = value[part]
        assert {node["val"] for node in nodes(config) if node.get("nodeType") == "const"} <= summaries
    return panels


def test_a_report_is_published_updated_shared_and_replaced_once_deleted(folder, server, log_in, tmp_path):
    plan = {
        "arms": ("neutral", "<b>乐观</b>"),
        "name": "a/b? #1",
        "wandb": {"project": "tilt", "entity": "lab"},
    }
    folder.plan(**plan).train().measure(dataset="my.data*")
    with Mirror(folder.root, Wandb(**plan["wandb"])):
        pass
    log_in()
    message = publish(folder.root, share=False)
    (report,) = server.reports
    assert message.splitlines() == [
        f"W&B runs: {server.url}/lab/tilt/groups/a%2Fb%3F%20%231",
        f"W&B Report: {server.url}/lab/tilt/reports/a-b-1--{report}",
    ]
    assert not server.tokens
    assert not list(folder.root.glob("wandb/offline-run-*"))
    titles = {panel["config"].get("chartTitle") for panel in checked_spec(server, Study(folder.root))}
    assert {"Tilt", "Tilt: change", "Tilt: change against √KL", "PPO: Reward"} <= titles
    histories = {run: server.history(run) for run in server.runs}
    assert len(histories) == 2

    # Calm is invalid throughout, so it has no curve to draw.
    folder.plan(**plan, instruments=("tilt", "calm")).measure(invalid=[0, 10, 20, 30])
    study = Study(folder.root)
    write_report(study)
    message = publish(folder.root, share=True)
    assert list(server.reports) == [report]
    assert "Calm" not in {panel["config"].get("chartTitle") for panel in checked_spec(server, study)}
    for run, earlier in histories.items():
        assert server.history(run)[: len(earlier)] == earlier
        assert len(server.history(run)) == len(earlier) + 4 + 3  # Calm's readings and changes
    (token,) = (each["token"] for each in server.tokens[report])
    assert f"--{report}?accessToken={token}\n" in message
    assert "whole project lab/tilt" in message
    assert not any(token.encode() in file.read_bytes() for file in folder.root.rglob("*") if file.is_file())

    # The newest artifact is a study folder, and the items are those that were measured.
    *_, (name, artifact) = (
        each for each in server.artifacts.items() if each[1]["artifactTypeName"] == "study"
    )
    assert {"metrics.csv", "report.html"} <= set(artifact["files"])
    for file in artifact["files"]:
        (tmp_path / "download" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "download" / file).write_bytes(server.uploads[f"{name}/{file}"])
    pd.testing.assert_frame_equal(Study(tmp_path / "download").drift, study.drift)
    run = artifact["runName"]
    table = json.loads(server.uploads[f"{run}/{server.summary(run)['tables/tilt_items']['path']}"])
    items = pd.DataFrame(table["data"], columns=table["columns"]).sort_values(["checkpoint", "value"])
    expected = study.table("tilt").query("arm == 'neutral'").sort_values(["checkpoint", "value"])
    pd.testing.assert_frame_equal(
        items.reset_index(drop=True), expected[items.columns].reset_index(drop=True)
    )

    histories, artifacts = {run: server.history(run) for run in server.runs}, set(server.artifacts)
    server.reports.clear()
    publish(folder.root, share=False)
    assert {run: server.history(run) for run in server.runs} == histories
    assert set(server.artifacts) == artifacts
    assert report not in server.reports
    checked_spec(server, study)


def test_failures_name_their_cause(folder, server, log_in):
    with pytest.raises(InputError, match="not a study folder"):
        publish(folder.root, share=False)
    folder.plan().measure(0)
    with pytest.raises(InputError, match="Run `wandb login`"):
        publish(folder.root, share=False)
    assert server.operations == []
    log_in("f" * 40)
    with pytest.raises(InputError, match="wandb login --relogin"):
        publish(folder.root, share=False)
    log_in()
    server.refuse = lambda operation: operation == "UpsertBucket" and 403
    with pytest.raises(RunError, match="UpsertBucket is refused"):
        publish(folder.root, share=False)
