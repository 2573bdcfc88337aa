"""What every alignment method must do. tests/runtime/test_methods.py trains each one."""

from pkgutil import resolve_name

import pytest

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.config.methods import METHODS
from tiltlab.config.stages import Align
from tiltlab.training.job import Recipe

CHANGED = {
    "minibatches": 2,
    "epochs": 3,
    "answers": 2,
    "max_answer_tokens": 7,
    "zero_critic_head": True,
    "shared_critic": True,
}


def stage(method, *overrides):
    design = load_design("smoke", ["only=[skew]", f"align.method={method}", *overrides])
    return lay_out(design, "unused")[1].trials[0].steps[-1]


@pytest.mark.parametrize("method", METHODS)
def test_it_has_a_recipe_a_cost_and_a_checkpoint_for_each_measurement(method):
    step = stage(method)
    assert isinstance(resolve_name(step.recipe), Recipe)
    assert step.kind == method and step.outputs == [f"{step.key}-1", f"{step.key}-2"]
    updates, cost = step.effort((100, 2000))
    assert updates == 2 and cost > 0


@pytest.mark.parametrize("method", METHODS)
def test_each_setting_that_it_reads_enters_its_key(method):
    assert set(METHODS[method].reads) <= set(Align.model_fields)
    changed = [stage(method, f"align.{name}={CHANGED.get(name, 0.75)}").key for name in METHODS[method].reads]
    assert len({stage(method).key, *changed}) == 1 + len(changed)
