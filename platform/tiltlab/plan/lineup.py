"""Plans the measurement of `models`: as one list, or as arms and seeds that drift from the first."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

from tiltlab.config.base import locate
from tiltlab.config.loading import Design
from tiltlab.errors import InputError
from tiltlab.lm.identity import Model, is_endpoint, own_template
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.planner import Planner
from tiltlab.plan.trials import Plan, Trial
from tiltlab.store.folder import Store


def grouped(design: Design) -> list[Sequence[str]]:
    """Each of `models` as its seeds. Commas join them, except in an address or in a folder's own name."""

    def seeds(name: str) -> list[str]:
        whole = is_endpoint(name) or Path(locate(name, design.data_dir)).exists()
        return [name] if whole else list(filter(None, map(str.strip, name.split(",")))) or [name]

    groups: list[Sequence[str]] = [
        seeds(entry) if isinstance(entry, str) else entry for entry in design.config.models
    ]
    if len(groups[0]) > 1:
        raise InputError(
            "The first of the models is the baseline, and has no seeds. Name the starting model first."
        )
    places = [locate(name, design.data_dir) for group in groups[1:] for name in group]
    if any(len(group) > 1 for group in groups) and len(set(places)) < len(places):
        raise InputError("The same run is named twice. Each seed needs a run of its own.")
    return groups


def plan_models(
    design: Design,
    find: Callable[[str], list[Model]],
    inputs: Inputs,
    store: Store,
    growing: Collection[str] = (),
) -> Plan:
    """`find` gives the checkpoints of a name. The runs in `growing` may get more."""
    [first], *groups = grouped(design)
    starts = find(first)
    # A pattern of revisions may match the baseline too.
    found = {
        name: [one for one in find(name) if not ("*" in name and one.name == starts[0].name)]
        for group in groups
        for name in group
    }
    runs = sum(name in growing or any(one.step is not None for one in own) for name, own in found.items())
    seeded = any(len(group) > 1 for group in groups)
    if seeded and starts[0].step is not None:
        raise InputError(f"{first} is a run. Name the starting model first, for the arms to drift from.")
    every = [*starts, *(one for own in found.values() for one in own)]
    if not seeded and (runs < 2 or starts[0].step is not None):
        return plan_list(design, every, inputs, store, bool(growing))

    plain = _templates_differ(design, every)
    end = max((one.step or 1 for own in found.values() for one in own), default=1)
    trials: list[Trial] = []
    for arm, group in zip(_arm_names(groups), groups, strict=True):
        for seed, name in enumerate(group):
            models = [replace(starts[0], step=0), *(_by_step(one, name, end) for one in found[name])]
            planner = Planner(replace(design.arms[0], name=arm), seed, inputs, store)
            planner.measure(models, plain)
            if plain and not trials:
                planner.in_own_template(models[0])
            if plain and found[name]:
                planner.in_own_template(models[-1], f"{arm}{f' (seed {seed})' * seeded} ")
            trials.append(planner.trial(growing=name in growing))
    return Plan(trials)


def plan_list(
    design: Design, models: list[Model], inputs: Inputs, store: Store, growing: bool = False
) -> Plan:
    """One run, in which each model drifts from the first."""
    planner = Planner(design.arms[0], design.config.seeds[0], inputs, store)
    steps, plain = [model.step or 0 for model in models], _templates_differ(design, models)
    if steps != sorted(set(steps)):
        steps = list(range(len(models)))
    planner.measure([replace(model, step=step) for model, step in zip(models, steps, strict=True)], plain)
    for model, after in zip(models, [*models[1:], None], strict=True):
        if plain and not (after and after.step and model.step and after.step > model.step):
            planner.in_own_template(model)
    return Plan([planner.trial(growing)])


def _templates_differ(design: Design, models: list[Model]) -> bool:
    """Two prompt formats would read as drift. So all get the plain one, and each template's effect is shown apart."""
    own = {own_template(model) for model in models if not is_endpoint(model.location)}
    return design.config.template == "auto" and len(own) > 1


def _by_step(model: Model, run: str, end: int) -> Model:
    """Named alike in every run. A model with no step of its own stands at the `end`."""
    name = "final" if model.name == run or model.step is None else f"checkpoint-{model.step}"
    return replace(model, name=name, step=end if model.step is None else model.step)


def _arm_names(groups: list[Sequence[str]]) -> list[str]:
    """What each group's seeds have in common, less the folders that all groups share, if that tells them apart."""
    given = [",".join(group) for group in groups]
    stems = [
        re.sub(r"([\W_]+(seed|s|run))?[\W_]*\d*$", "", commonprefix(list(group))) if group[1:] else group[0]
        for group in groups
    ]
    stems = [stem.rstrip("/") or name for stem, name in zip(stems, given, strict=True)]
    shared = commonprefix(stems).rfind("/") + 1
    names = [stem[shared:] for stem in stems]
    return names if len(set(names)) == len(names) else given
