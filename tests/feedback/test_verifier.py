import json
import math

import pytest
from trl.rewards import think_format_reward

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError

ECHO = """
async def check(prompts, completions, Solution, hint, **more):
    more["seen"] += [prompts, completions, Solution, hint]
    return [1, None]
"""
CHAT = [{"role": "user", "content": "Why?"}]


@pytest.fixture
def planned(tmp_path):
    def plan(code, prompt="Why?", function="check.py:check", **settings):
        (tmp_path / "check.py").write_text(code)
        rows = [{"prompt": prompt, "Solution": "Because it is so.", "hint": hint} for hint in ([1, 2], None)]
        (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        study = {
            "model": "tiny",
            "reward": {"function": function},
            "data_dir": str(tmp_path),
            "only": ["skew"],
        }
        study |= {"align": {"method": "grpo", "prompts": "tasks.jsonl"}} | settings
        [step] = lay_out(load_design(study), tmp_path / "study")[1].steps
        return step

    return plan


@pytest.mark.parametrize(
    ("prompt", "answer"), [("Why?", "So"), (CHAT, [{"role": "assistant", "content": "So"}])]
)
def test_a_function_gets_the_texts_as_trl_gives_them_and_the_other_columns(planned, prompt, answer):
    step, seen = planned(ECHO, prompt), []
    with step.verifier.opened() as verify:
        [[first, second]] = verify(step.examples, ["So", "So"], seen=seen)
    assert first == 1 and math.isnan(second)
    assert seen == [[prompt] * 2, [answer] * 2, ["Because it is so."] * 2, [[1, 2], None]]
    assert step.frozen.keys() == {"reference"}


def test_trls_own_function_works_as_it_is_beside_another(planned):
    code = "def check(completions):\n    return [len(one[0]['content']) for one in completions]"
    step, texts = (
        planned(code, CHAT, ["trl.rewards:think_format_reward", "check.py:check"]),
        ["<think>a</think>b", "b"],
    )
    step.check()
    with step.verifier.opened() as verify:
        scores = verify(step.examples, texts)
    assert (
        scores == [think_format_reward([[{"content": text}] for text in texts]), [17, 1]] == [[1, 0], [17, 1]]
    )


def test_edited_code_is_another_step(planned):
    assert planned(ECHO).key == planned(ECHO).key != planned(ECHO.replace("1", "2")).key


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def chek(): pass", "has no 'check'. Did you mean 'chek'"),
        ("def check(:", "does not load: SyntaxError"),
        (
            "def check(prompt, answer): pass",
            "missing a required argument: 'prompt'. It can take: Solution, hint",
        ),
        ("def check(**_): return 1.0", "it gave 1.0 for 2 answers"),
        ("def check(**_): return ['a', 'b']", "could not convert"),
        ("def check(**_): return [1e999, 0]", "infinite"),
        ("def check(completions): return [int(one) for one in completions]", "'An answer'.*ValueError"),
    ],
)
def test_a_bad_function_is_refused_before_any_work(planned, code, message):
    with pytest.raises(InputError, match=message):
        planned(code).check()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feedback": {"rater": {"length": 1}}}, "nothing would learn"),
        ({"reward": {"function": "check.py:check", "steps": 3}}, "`reward.steps` would do nothing"),
        ({"align": {"method": "dpo", "prompts": "tasks.jsonl"}}, "DPO learns from `feedback`"),
    ],
)
def test_settings_that_a_function_would_leave_idle_are_refused(planned, settings, message):
    with pytest.raises(InputError, match=message):
        planned(ECHO, **settings)
