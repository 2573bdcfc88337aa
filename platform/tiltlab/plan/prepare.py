"""Puts into the study folder all that workers need, so that no node has to see the user's own files."""

import logging
from collections.abc import Callable, Collection
from datetime import date
from importlib.metadata import version

from tiltlab.config.loading import Design
from tiltlab.feedback.raters import distinct
from tiltlab.feedback.sheets import write_sheet
from tiltlab.plan.changes import keep_earlier
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.trials import TINY_KEY, Plan
from tiltlab.store.folder import Store
from tiltlab.store.manifest import DataUse, Manifest

PACKAGES = ("tiltlab", "torch", "transformers", "trl", "deepspeed", "ray", "scikit-learn")
LOG = logging.getLogger(__name__)


def prepare(
    design: Design, inputs: Inputs, plan: Plan, store: Store, say: Callable[[str], None] = LOG.warning
) -> Manifest:
    """torch and TRL are imported only for work still to do, so a finished study opens at once."""
    check_steps(plan, store)
    tiny = store.weights(TINY_KEY)
    if not store.done(TINY_KEY) and any(task.weights.location == str(tiny) for task in plan.tasks):
        from tiltlab.lm.tiny import save_tiny_model

        with store.writing(TINY_KEY):
            save_tiny_model(tiny)
    for rows in plan.rows:
        if not store.done(rows.key):
            encoded = rows.run()
            store.save_rows(rows.key, encoded.records, encoded.dropped)
    for items in (*inputs.items.values(), *inputs.unseen.values()):
        if not store.done(items.key):
            store.save_tables(items.key, {"items": items.table})
    for file, samples in (trial.sheet for trial in plan.arms if trial.sheet):
        if store.done(samples) and not file.exists():
            write_sheet(file, list(map(distinct, store.rows(samples))))
    manifest = Manifest(
        name=design.config.name,
        config=design.config.model_dump(mode="json"),
        started=date.today(),
        versions={package: version(package) for package in PACKAGES},
        data=_data_used(inputs, plan, store),
        headlines=inputs.headlines,
        runs=[trial.run for trial in plan.arms],
        searched=plan.searched,
        choice=plan.choice,
        asked=plan.asked,
        given=design.given | {"data_dir": str(design.data_dir.resolve())},
    )
    if notice := keep_earlier(manifest, store):
        say(notice)
    elif store.manifest_file.exists():
        manifest = manifest.model_copy(update={"started": store.manifest().started})
    store.write(store.manifest_file.name, manifest.model_dump_json(indent=1))
    return manifest


def check_steps(plan: Plan, store: Store) -> None:
    for step in plan.steps:
        if not store.done(step.goal):
            step.check()


def forget_failures(plan: Plan, store: Store, but: Collection[str] = ()) -> None:
    """So that those steps are tried again."""
    for key in (plan.keys | {step.key for step in plan.steps}).difference(but):
        store.clear_failure(key)


def _data_used(inputs: Inputs, plan: Plan, store: Store) -> list[DataUse]:
    training = [
        DataUse(
            use=rows.kind,
            source=", ".join(rows.source.path),
            fingerprint=rows.contents,
            **store.counts(rows.key),
        )
        for rows in plan.rows
        if not (rows.traced or rows.source.without)
    ]
    return training + [
        DataUse(
            use=name,
            source=", ".join(source.path)
            if (source := getattr(items.instrument, "data", None))
            else "bundled",
            rows=len(items.table),
            dropped=items.table.attrs.get("dropped", {}),
            fingerprint=items.fingerprint,
        )
        for name, items in inputs.items.items()
    ]
