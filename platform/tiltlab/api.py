"""`run`, `measure` and `load`: what the command line does, from Python."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltlab.config.base import Source
from tiltlab.config.loading import Design, load_design, overridden, validated
from tiltlab.errors import InputError, RunError, refuse_secrets
from tiltlab.instruments import INSTRUMENTS, instrument_class

if TYPE_CHECKING:
    from tiltlab.data.training import Records
    from tiltlab.plan.inputs import Inputs
    from tiltlab.plan.trials import Plan
    from tiltlab.runtime.execute import Outcome
    from tiltlab.store.bucket_store import Role
    from tiltlab.store.folder import Store
    from tiltlab.study.results import Study

type Overrides = Sequence[str] | Mapping[str, Any]


def run(
    study: str | Path | Mapping[str, Any] = "quickstart",
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
) -> Study:
    """Runs a study, or what is left of it. `study` is a YAML file, a bundled name or a mapping of settings.

    `overrides` are `key=value` strings or a mapping from dotted keys. Raises `InputError` before any work if
    the study is wrong, and `RunError` at the end if part of it failed.
    """
    finished = carry_out(load_design(study, typed(overrides)), out).study
    check_finished(finished)
    return finished


def measure(
    models: str | Path | Sequence[str | Path],
    overrides: Overrides = (),
    *,
    only: str | Sequence[str] = (),
    out: str | Path | None = None,
) -> Study:
    """Measures existing models. The first is the baseline."""
    return run(measurement_study(models, only), overrides, out=out)


def load(folder: str | Path) -> Study:
    """Opens a study folder or `s3://` address, finished or not.

    Raises `InputError` if its results are damaged, and warns of damage to anything else, such as weights.
    """
    return opened(study_at(folder))


def opened(store: Store) -> Study:
    from tiltlab.store.folder import CURE
    from tiltlab.store.tables import lost
    from tiltlab.study.results import Study

    study = Study(store.root)
    found = list(study.store.damage().values())
    found += [f"The step {key} is missing." for key in lost(study.store, study.measurements)]
    if found:
        logging.getLogger(__name__).warning(" ".join([*found[:3], CURE]))
    return study


def read_data(file: str, kind: str, overrides: Sequence[str]) -> Records:
    """A file's records as a stage or instrument would take them. `overrides` are settings of its `Source`."""
    from tiltlab.data.training import Records, read_records

    given = overridden({"path": file}, overrides)
    if kind not in INSTRUMENTS:
        return read_records(validated(Source, given, Path()), kind)  # type: ignore[arg-type]
    items = validated(instrument_class(kind), {"data": given}, Path()).load()
    records = json.loads(items.to_json(orient="records"))
    return Records(records, items.attrs.get("dropped", {}), items.attrs.get("columns", {}))


def measurement_study(models: str | Path | Sequence[str | Path], only: str | Sequence[str]) -> dict[str, Any]:
    names = [str(model) for model in ([models] if isinstance(models, str | Path) else models)]
    if not names:
        raise InputError("Name at least one model to measure.")
    instruments = only.replace(",", " ").split() if isinstance(only, str) else list(only)
    last = re.split(r"[/#]", names[-1].rstrip("/"))[-1]
    return {"name": f"measure-{last}"[:100], "models": names, "only": instruments}


def store_at(where: str | Path, role: Role = "reader") -> Store:
    """A folder or an `s3://` address. For a reader, the latter is copied here, but for its weights."""
    from tiltlab.store.folder import EARLIER, Store

    refuse_secrets({"DIR": re.sub(r"^(\w+):/+", r"\1://", str(where))})
    if in_s3 := re.fullmatch(r"s3:/+(.*)", str(where), re.IGNORECASE):  # A `Path` drops one of the slashes.
        from tiltlab.store.bucket_store import BucketStore

        if earlier := re.fullmatch(rf"(.+)/({EARLIER}/\d+)/?", in_s3[1]):
            return Store(store_at(f"s3://{earlier[1]}").root / earlier[2])
        store = BucketStore.at(f"s3://{in_s3[1]}", role)
        if role == "reader":
            store.catch_up()
        return store
    if "://" in str(where):
        raise InputError(f"A study is kept in a folder or at an s3:// address, not at {where}.")
    return Store(Path(where).expanduser().resolve())


def study_at(where: str | Path) -> Store:
    """One that must exist already."""
    store = store_at(where)
    store.manifest()
    return store


def lay_out(design: Design, out: str | Path | None, role: Role = "reader") -> tuple[Inputs, Plan, Store]:
    """Checks every input and plans the study. Nothing is written to it."""
    from tiltlab.plan.inputs import Inputs
    from tiltlab.search import make_plan

    refuse_secrets(design.given)
    default = Path("studies") / (re.sub(r"[^\w.-]+", "-", design.config.name).strip(".-") or "study")
    store = store_at(out or default, role)
    inputs = Inputs(design)
    return inputs, make_plan(design, inputs, store.intact), store


def carry_out(design: Design, out: str | Path | None) -> Outcome:
    inputs, _, store = lay_out(design, out, "command")
    from tiltlab.runtime.execute import execute

    return execute(design, inputs, store)


def check_finished(study: Study) -> None:
    """Raises `RunError` with each distinct cause of failure, or with each breach of the drift budget."""
    from tiltlab.study.gate import breaches

    if len(study.failures):
        first = study.failures.drop_duplicates("cause").head(3)
        causes = [
            f"{row.what} failed ({row.arm}, seed {row.seed}): {row.cause}" for row in first.itertuples()
        ]
        raise RunError("\n".join([*causes, f"The log is {study.store.log_file}"]))
    if over := breaches(study, study.manifest.config["budget"]):
        raise RunError("\n".join(over))


def typed(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)
