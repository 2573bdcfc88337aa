"""A study's design, and the results that its folder has so far → its plan."""

from tiltlab.config.loading import Design
from tiltlab.lm.identity import Model
from tiltlab.study.inputs import Inputs
from tiltlab.study.plan import Plan
from tiltlab.study.planner import Planner
from tiltlab.study.stopping import plan_trial
from tiltlab.study.store import Store


def make_plan(design: Design, inputs: Inputs, store: Store) -> Plan:
    config = design.config
    if config.models:
        return plan_measurements(design, inputs.models(config.models), inputs, store)
    if not config.search:
        return Plan([plan_trial(arm, seed, inputs, store) for arm in design.arms for seed in config.seeds])
    from tiltlab.study.search import plan_search

    for arm in design.arms:  # so that a bad file or model at an edge of the space is refused now
        Planner(arm, config.seeds[0], inputs, store).train()
    return plan_search(design, config.search, inputs, store)


def plan_measurements(design: Design, models: list[Model], inputs: Inputs, store: Store) -> Plan:
    return Plan([Planner(design.arms[0], design.config.seeds[0], inputs, store).measure(models)])
