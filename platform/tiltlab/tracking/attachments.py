"""What a W&B run holds besides its curves: config, tables and artifacts."""

import copy
import json
import re
from typing import Any

import pandas as pd
import wandb

from tiltlab.data.spreadsheet import csv_text
from tiltlab.store.folder import MARKER, Store
from tiltlab.store.manifest import Manifest, Run
from tiltlab.store.tables import RUN
from tiltlab.study.results import Study
from tiltlab.tracking.contents import WITHHELD, is_complete, step_keys
from tiltlab.tracking.history import key, of_run


def config(manifest: Manifest, run: Run) -> dict[str, Any]:
    """The study's settings as this run has them."""
    tree = copy.deepcopy(manifest.config)
    for name in ("arms", "sweep", "seeds", "wandb"):
        tree.pop(name, None)
    for dotted, value in run.settings.items():
        *parents, leaf = dotted.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[leaf] = value
    return tree | {"arm": run.arm, "seed": run.seed, "versions": manifest.versions}


def run_tables(study: Study, run: Run) -> dict[str, pd.DataFrame]:
    tables = {key("tables", "readings"): of_run(study.readings, run).drop(columns=RUN)}
    parts: dict[str, dict[str, pd.DataFrame]] = {}
    for row in of_run(study.measurements, run).query("done").itertuples():
        if (file := study.store.folder(row.key) / "items.parquet").exists():
            parts.setdefault(row.instrument, {})[row.checkpoint] = pd.read_parquet(file)
    for instrument, by_checkpoint in parts.items():
        # W&B cuts a long table short, so the last checkpoint goes first, and then the rest in order.
        *earlier, last = by_checkpoint
        items = pd.concat(by_checkpoint, keys=[last, *earlier], names=["checkpoint"])
        tables[key("tables", f"{instrument}_items")] = items.reset_index(level=0)
    return {name: rows for name, rows in tables.items() if len(rows)}


def study_tables(study: Study) -> dict[str, pd.DataFrame]:
    """Verdicts are corrected over the whole study, so they belong to no one run."""
    tables = {
        "drift": study.drift[(study.drift.slice == "") | study.drift.verdict.notna()],
        "contrasts": study.contrasts,
        "effects": study.effects,
    }
    return {key("study", name): rows for name, rows in tables.items() if len(rows)}


def as_table(rows: pd.DataFrame) -> wandb.Table:
    rows = rows.head(wandb.Table.MAX_ROWS)
    # Through JSON, every kind of missing value becomes None and every array a list.
    cells = json.loads(rows.to_json(orient="values", double_precision=15, default_handler=str))
    return wandb.Table(columns=list(map(str, rows.columns)), data=cells, allow_mixed_types=True)


def results(study: Study, run_id: str, reported: bool) -> wandb.Artifact:
    """The study folder without its models and training data. `tiltlab.load` opens a download of it."""
    from tiltlab.report.files import csv_tables  # Slow to import, and needed by one run, at its end.
    from tiltlab.report.page import page

    store = study.store
    artifact = wandb.Artifact(_artifact_name(study.manifest.name, run_id), type="study")
    texts = {store.manifest_file.name: study.manifest.model_dump_json(indent=1)}
    if reported:
        texts["report.html"] = page(study, training_text=False)
        texts |= {name: csv_text(table) for name, table in csv_tables(study).items()}
    files = []
    for step in dict.fromkeys(step for run in study.manifest.runs for step in step_keys(run)):
        files.append(store.history_file(step))
        if store.failure(step):
            texts[store.failure_file(step).relative_to(store.home).as_posix()] = WITHHELD
        if store.done(step) and not (store.folder(step) / "rows.json").exists():
            files += [*store.folder(step).glob("[!.]*.parquet"), store.folder(step) / MARKER]
    for name, text in texts.items():
        with artifact.new_file(name, "wb") as new:
            new.write(text.encode())
    for file in filter(lambda file: file.exists(), files):
        name = file.relative_to(store.home).as_posix()
        fixed = file.suffix == ".parquet"  # Only what may yet change is copied before it is sent.
        artifact.add_file(str(file), name, skip_cache=True, policy="immutable" if fixed else "mutable")
    return artifact


def weights(store: Store, run: Run, run_id: str) -> wandb.Artifact | None:
    """The run's last model, if it trained one."""
    if not (run.model and is_complete(store, run) and (folder := store.weights(run.model)).is_dir()):
        return None
    artifact = wandb.Artifact(_artifact_name("model", run_id), type="model")
    artifact.add_dir(str(folder), skip_cache=True, policy="immutable")
    return artifact


def _artifact_name(name: str, run_id: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', name)}-{run_id}".lstrip("-")
