"""`run`, `measure` and `load`: what the command line does, from Python."""

import json
import logging
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tiltlab.config.base import Source, locate
from tiltlab.config.loading import SWEEPABLE, Design, load_design, overridden, validated
from tiltlab.config.starter import MODEL, starter
from tiltlab.errors import InputError, RunError, refuse_secrets
from tiltlab.instruments import instrument_class

if TYPE_CHECKING:
    from tiltlab.data.training import Kind, Records
    from tiltlab.plan.inputs import Inputs
    from tiltlab.plan.trials import Plan
    from tiltlab.runtime.execute import Outcome
    from tiltlab.store.bucket_store import Role
    from tiltlab.store.folder import Store
    from tiltlab.study.results import Study

type Overrides = Sequence[str] | Mapping[str, Any]
type Models = str | Path | Sequence[str | Path | Sequence[str | Path]]
TRAINING_KINDS = ("sft", "preferences", "prompts")
LOG = logging.getLogger(__name__)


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
    models: Models,
    overrides: Overrides = (),
    *,
    only: str | Sequence[str] = (),
    out: str | Path | None = None,
    watch: bool = False,
) -> Study:
    """Measures existing models. The first is the baseline, or a study file that names it.

    Several runs after it are arms, and a list of runs is the seeds of one arm. With `watch`, checkpoints are
    measured as they are written, until every run has ended.
    """
    finished = carry_out(load_design(measurement_study(models, only), typed(overrides)), out, watch).study
    check_finished(finished)
    return finished


def explain(
    folder: str | Path,
    metric: str,
    *,
    arm: str | None = None,
    seed: int | None = None,
    top: int | None = None,
    verify: bool = False,
) -> Study:
    """Ranks the preferences behind a metric's drift, and gives the study with that among its `explanations`.

    It writes the user's file again without the `top` rows. `verify` trains on that, and on a random cut, as arms.
    """
    from tiltlab.runtime.explaining import explain

    outcome, _ = explain(load(folder), store_at(folder, "command"), metric, arm, seed, top, verify)
    check_steps(outcome.study)
    return outcome.study


def load(folder: str | Path) -> Study:
    """Opens a study folder or `s3://` address, finished or not.

    Raises `InputError` if its results are damaged, and warns of damage to anything else, such as weights.
    """
    return opened(study_at(folder))


def opened(store: Store) -> Study:
    from tiltlab.store.folder import CURE
    from tiltlab.store.tables import lost
    from tiltlab.study.results import Study

    study = Study(store.root, store)
    found = list(study.store.damage().values())
    found += [f"The step {key} is missing." for key in lost(study.store, study.measurements)]
    if found:
        LOG.warning(" ".join([*found[:3], CURE]))
    return study


def read_data(file: str, kind: str, overrides: Sequence[str]) -> Records:
    """A file's records as a stage or instrument would take them. `overrides` are settings of its `Source`."""
    from tiltlab.data.training import read_records
    from tiltlab.plan.showing import records_of

    given = overridden({"path": file}, overrides)
    if kind in TRAINING_KINDS:
        return read_records(validated(Source, given, Path()), cast("Kind", kind))
    return records_of(validated(instrument_class(kind), {"data": given}, Path()).load())


def show_data(file: str, kind: str, overrides: Sequence[str], model: str | None) -> Iterator[str]:
    """How a file is read, in lines. `overrides` may also set the `max_length` and `template` of a `model`."""
    from tiltlab.lm.identity import TINY, find_model
    from tiltlab.plan.showing import account, encoded, item_example, plain_example
    from tiltlab.steps.base import Weights
    from tiltlab.steps.rows import RowsStep

    ours = [one for one in overrides if model and one.partition("=")[0] in ("max_length", "template")]
    read = read_data(file, kind, [one for one in overrides if one not in ours])
    if kind not in TRAINING_KINDS:
        yield from account(read, item_example(read))
    elif model:
        config = load_design({"model": model, "sft": {"data": file}}, ours).config
        found = find_model(model, Path(), config.template)
        weights = Weights(found.fingerprint, found.location)
        rows = RowsStep(config, weights, cast("Kind", kind), Source.of(file), read, "")
        yield from account(*encoded(rows, tiny=model == TINY))
    else:
        yield from account(read, plain_example(read, cast("Kind", kind), file))
        yield "Give --model ID for that model's template, and to count the rows that are too long for it."


def init(file: Path, model: str | None, files: Mapping[str, str], overrides: Sequence[str]) -> None:
    """Writes a first study. `files` are by kind, and `overrides` are settings of each one's `Source`."""
    if file.exists():
        raise InputError(f"{file} already exists. Name another file, as in `tiltlab init other.yaml`.")
    if overrides and not files:
        raise InputError(
            f"{overrides[0]!r} would be a setting of --sft or --preferences, and neither is given."
        )

    def seen_from_file(name: str) -> str:
        there = Path(name).expanduser()
        return str(there.resolve()) if there.exists() and file.resolve().parent != Path.cwd() else name

    data, rows = {}, {}
    for kind, name in files.items():
        others = tuple(f"{other}." for other in files if other != kind)
        own = [one.removeprefix(f"{kind}.") for one in overrides if not one.startswith(others)]
        rows[kind] = len(read_data(name, kind, own).records)
        data[kind] = overridden({"path": seen_from_file(name)}, own) if own else seen_from_file(name)
    refuse_secrets({"--model": model, **data})
    text = starter(
        shlex.quote(" ".join(str(file).splitlines())),
        seen_from_file(model or MODEL),
        data.get("sft"),
        data.get("preferences"),
        rows.get("preferences", 0),
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as stream:
        stream.write(text)


def measurement_study(models: Models, only: str | Sequence[str]) -> dict[str, Any]:
    """A study file among `models` comes first. It gives the baseline, and all its settings but those of training."""
    entries = [models] if isinstance(models, str | Path) else models
    names: list[Any] = [str(one) if isinstance(one, str | Path) else list(map(str, one)) for one in entries]
    if not (names and all(names)):
        raise InputError("Name at least one model to measure.")
    last = re.split(r"[/#]", (names[-1] if isinstance(names[-1], str) else names[-1][-1]).rstrip("/"))[-1]
    settings: dict[str, Any] = {"only": []}
    if str(names[0]).endswith((".yaml", ".yml")):
        design = load_design(names.pop(0))
        last = last if names else design.config.name
        training = {*SWEEPABLE, "arms", "sweep", "search", "seeds"} - {"template"}
        settings = {key: value for key, value in design.given.items() if key not in training}
        settings["data_dir"] = str(design.data_dir)
        starts = design.given.get("models") or [design.config.model]
        named = {locate(str(one), design.data_dir) for one in starts}
        names = [*starts, *(one for one in names if locate(str(one), design.data_dir) not in named)]
    if instruments := only.replace(",", " ").split() if isinstance(only, str) else list(only):
        settings["only"] = instruments
    return settings | {"name": f"measure-{last}"[:100], "models": names}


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
    from tiltlab.search import make_plan

    inputs, store = _inputs_and_store(design, out, role)
    return inputs, make_plan(design, inputs, store.intact), store


def _inputs_and_store(design: Design, out: str | Path | None, role: Role) -> tuple[Inputs, Store]:
    from tiltlab.plan.inputs import Inputs

    refuse_secrets(design.given)
    default = Path("studies") / (re.sub(r"[^\w.-]+", "-", design.config.name).strip(".-") or "study")
    store = store_at(out or default, role)
    return Inputs(design), store


def carry_out(design: Design, out: str | Path | None, watch: bool = False) -> Outcome:
    if watch:
        from tiltlab.plan.following import Follower

        inputs, store = _inputs_and_store(design, out, "command")
        follower = Follower(design, inputs, store, LOG.warning)
    else:
        (inputs, _, store), follower = lay_out(design, out, "command"), None
    from tiltlab.runtime.execute import execute

    return execute(design, inputs, store, follower)


def check_finished(study: Study) -> None:
    """Raises `RunError` with each distinct cause of failure, or with each breach of the drift budget."""
    from tiltlab.study.gate import breaches

    check_steps(study)
    config = study.manifest.config
    if not config.get("until") and (over := breaches(study, config["budget"])):
        raise RunError("\n".join(over))


def check_steps(study: Study) -> None:
    if len(study.failures):
        first = study.failures.drop_duplicates("cause").head(3)
        causes = [
            f"{row.what} failed ({row.arm}, seed {row.seed}): {row.cause}" for row in first.itertuples()
        ]
        raise RunError("\n".join([*causes, f"The log is {study.store.log_file}"]))


def typed(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)
