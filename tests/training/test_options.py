from dataclasses import fields, make_dataclass, replace

import pytest

from tiltlab.errors import InputError
from tiltlab.training.dpo import DPO
from tiltlab.training.groups import GRPO, RLOO
from tiltlab.training.ppo import PPO
from tiltlab.training.reward import REWARD
from tiltlab.training.sft import SFT
from tiltlab.training.stages import check_options


@pytest.mark.parametrize("recipe", [SFT, REWARD, PPO, DPO, RLOO, GRPO])
def test_each_option_of_trl_is_listed_as_acting_or_is_refused_without_its_value(recipe):
    accepted = set()
    for field in fields(recipe.config):
        needs = recipe.options.get(field.name)
        beside = {needs.key: next(filter(None, needs.values))} if needs else {}
        try:
            check_options(recipe, "align", {field.name: "SECRET"} | beside)
            accepted.add(field.name)
        except InputError as error:
            assert f"`{field.name}`" in str(error)
            assert "SECRET" not in str(error)
    assert accepted == set(recipe.options)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (PPO, {"epsilon_high": 0.3}, "not supported"),
        (PPO, {"mask_truncated_completions": True}, "not supported"),
        (RLOO, {"generation_kwargs": {}}, "not supported"),
        (SFT, {"assistant_only_loss": True}, "not supported"),
        (REWARD, {"dataset_num_proc": 2}, "not supported"),
        (SFT, {"hub_token": "x"}, "can hold a secret"),
        (GRPO, {"log_completions_hub_repo": "x"}, "send data elsewhere"),
        (DPO, {"trackio_space_id": "x"}, "send data elsewhere"),
        (DPO, {"beta": 1}, "tiltlab sets `beta` itself"),
        (SFT, {"weight_decy": 1}, "Did you mean 'weight_decay'"),
        (DPO, {"label_smoothing": 0.1}, "no effect unless `loss_type` is one of: aot"),
        (PPO, {"warmup_steps": 5}, "no effect unless `lr_scheduler_type`"),
        (SFT, {"optim": "sgd", "adam_beta1": 0.5}, "no effect unless `optim`"),
    ],
)
def test_a_refusal_gives_its_reason(recipe, options, message):
    with pytest.raises(InputError, match=f"align.trainer: .*{message}"):
        check_options(recipe, "align", options)


def test_an_option_that_trl_adds_later_is_refused():
    later = replace(SFT, config=make_dataclass("Later", [("novel", int, 0)]))
    with pytest.raises(InputError, match="`novel` is not supported"):
        check_options(later, "sft", {"novel": 1})
