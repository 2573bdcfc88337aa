"""Puts into the study folder all that workers need, so that no node has to see the user's own files."""

from collections.abc import Collection
from importlib.metadata import version

from tiltlab.config.loading import Design
from tiltlab.errors import InputError
from tiltlab.feedback.raters import distinct
from tiltlab.feedback.sheets import write_sheet
from tiltlab.study.inputs import Inputs
from tiltlab.study.manifest import DataUse, Manifest
from tiltlab.study.plan import TINY_KEY, TRAINED, Plan, Rows
from tiltlab.study.store import Store

PACKAGES = ("tiltlab", "torch", "transformers", "trl", "deepspeed", "ray", "scikit-learn")


def prepare(design: Design, inputs: Inputs, plan: Plan, store: Store) -> Manifest:
    """torch and TRL are imported only for work still to do, so a finished study opens at once."""
    for step in plan.steps:
        if step.kind in TRAINED and step.settings.trainer and not store.done(step.goal):
            from tiltlab.training.stages import check_options

            check_options(step.kind, step.settings.trainer)
    tiny = store.weights(TINY_KEY)
    if not store.done(TINY_KEY) and any(visit.weights.location == str(tiny) for visit in plan.visits):
        from tiltlab.lm.tiny import save_tiny_model

        with store.writing(TINY_KEY):
            save_tiny_model(tiny)
    for rows in plan.rows:
        if not store.done(rows.key):
            _tokenize(rows, store)
    for items in (*inputs.items.values(), *inputs.unseen.values()):
        if not store.done(items.key):
            store.save_items(items.key, items.table)
    for file, samples in (trial.sheet for trial in plan.arms if trial.sheet):
        if store.done(samples) and not file.exists():
            write_sheet(file, list(map(distinct, store.rows(samples))))
    manifest = Manifest(
        name=design.config.name,
        config=design.config.model_dump(mode="json"),
        versions={package: version(package) for package in PACKAGES},
        data=_data_used(inputs, plan, store),
        headlines={name: items.instrument.headlines for name, items in inputs.items.items()},
        runs=[trial.run for trial in plan.arms],
        searched=plan.searched,
        choice=plan.choice,
    )
    store.write(store.manifest_file.name, manifest.model_dump_json(indent=1))
    return manifest


def forget_failures(plan: Plan, store: Store, but: Collection[str] = ()) -> None:
    """So that those steps are tried again."""
    for key in (plan.keys | {step.key for step in plan.steps}).difference(but):
        store.clear_failure(key)


def _tokenize(rows: Rows, store: Store) -> None:
    from transformers import AutoConfig

    from tiltlab.lm.loading import context_length, load_renderer, pretrained
    from tiltlab.training.encoding import encode

    config = rows.config
    try:
        renderer = load_renderer(rows.model, config.template)
        room = min(config.max_length, context_length(pretrained(AutoConfig, rows.model)))
    except (OSError, ValueError) as error:
        raise InputError(f"The model {config.model} does not load: {str(error).splitlines()[0]}") from error
    if rows.kind == "prompts":
        room -= config.align.max_answer_tokens
        if room < 1:
            raise InputError("`align.max_answer_tokens` leaves no room for a prompt within `max_length`.")
    encoded = encode(renderer, rows.kind, rows.read, room, ", ".join(rows.source.path), rows.keep_chats)
    store.save_rows(rows.key, encoded.records, encoded.dropped)


def _data_used(inputs: Inputs, plan: Plan, store: Store) -> list[DataUse]:
    training = [
        DataUse(
            use=rows.kind,
            source=", ".join(rows.source.path),
            fingerprint=rows.fingerprint,
            **store.counts(rows.key),
        )
        for rows in plan.rows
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
