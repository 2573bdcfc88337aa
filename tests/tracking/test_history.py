import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltlab.store.manifest import Checkpoint
from tiltlab.study.results import Study
from tiltlab.tracking import history
from tiltlab.tracking.history import Row
from tiltlab.tracking.ledger import Ledger


@given(st.lists(st.text("a./*_ 天", min_size=1, max_size=4), min_size=2, max_size=2, unique=True))
def test_keys_hold_nothing_that_wandb_interprets_and_stay_distinct(names):
    first, second = (history.key("tilt", name) for name in names)
    assert first != second
    assert re.fullmatch(r"tilt/\w+", first)


@given(st.permutations(range(4)), st.lists(st.booleans(), min_size=4, max_size=4))
def test_the_summary_is_the_last_checkpoint_in_whatever_order_they_came(order, valid):
    names = ["tilt" if each else "invalid/tilt" for each in valid]
    rows = [Row(slot=str(at), axis="at", values={"at": at, names[at]: 10 + at}) for at in order]
    shown = {name: value for name, value in history.summary(rows).items() if value is not None}
    assert shown == {"at": 3, names[3]: 13}


def test_steps_that_a_resumed_stage_logs_again_are_not_added_again(folder):
    ledger, run = Ledger(), folder.plan().manifest.runs[0]
    for steps, expected in ((12, 11), (8, 11), (30, 30)):
        ledger.add(history.rows(Study(folder.train(steps).root), run))
        assert [row.values["train/ppo/step"] for row in ledger.rows] == list(range(1, expected + 1))


def test_more_instruments_keep_the_run_and_other_weights_do_not(folder):
    ledger = Ledger(sources=history.sources(folder.plan().manifest.runs[0]))
    assert ledger.agrees_with(history.sources(folder.plan(instruments=("calm", "tilt")).manifest.runs[0]))
    assert not ledger.agrees_with(history.sources(folder.plan(version=2).manifest.runs[0]))


def test_a_change_carries_the_root_of_its_checkpoints_kl(folder):
    study = Study(folder.plan().train().measure().root)
    rows = [row.values for row in history.rows(study, study.manifest.runs[0]) if row.slot.startswith("drift")]
    # An update logs the KL of the policy before it, and nothing follows the last.
    assert [row["checkpoint/sqrt_kl"] ** 2 for row in rows] == pytest.approx([11 / 4, 21 / 4, 30 / 4])


def test_reward_models_are_logged_by_round_apart_from_the_policy(folder):
    audits = [
        Checkpoint(name=f"reward-{n}", stage="reward", round=n, measurements={"tilt": f"audit-{n}"})
        for n in (1, 2)
    ]
    run = folder.plan().manifest.runs[0].model_copy(update={"rewards": audits})
    study = Study(
        folder.write_manifest(folder.manifest.model_copy(update={"runs": [run]})).train().measure().root
    )
    summary, expected = history.summary(history.rows(study, run)), study.readings.query("slice == ''")
    assert summary["checkpoint/reward_round"] == 2
    assert summary["reward_model/tilt/bundled/tilt"] == expected.set_index("checkpoint").value["reward-2"]
    assert summary["tilt/bundled/tilt"] == expected.set_index("checkpoint").value["ppo-30"]
