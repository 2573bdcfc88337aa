"""Plans a study as far as its results so far decide: where a run stops, and what a search tries next."""

from functools import partial

from tiltlab.config.loading import Design
from tiltlab.lm.runs import find_models
from tiltlab.plan.explanations import with_explanations
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.lineup import plan_models
from tiltlab.plan.planner import Planner
from tiltlab.plan.trials import Plan
from tiltlab.search.stopping import plan_trial
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Asked


def make_plan(design: Design, inputs: Inputs, store: Store, asked: Asked | None = None) -> Plan:
    return with_explanations(_own_plan(design, inputs, store), design, inputs, store, asked)


def _own_plan(design: Design, inputs: Inputs, store: Store) -> Plan:
    config = design.config
    if config.models:
        find = partial(find_models, data_dir=design.data_dir, template=config.template)
        return plan_models(design, find, inputs, store)
    if not config.search:
        return Plan([plan_trial(arm, seed, inputs, store) for arm in design.arms for seed in config.seeds])
    from tiltlab.search.race import plan_search

    for arm in design.arms:  # so that a bad file or model at an edge of the space is refused now
        Planner(arm, config.seeds[0], inputs, store).train()
    return plan_search(design, config.search, inputs, store)
