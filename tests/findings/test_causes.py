import pandas as pd

from tiltlab.report.files import write_report
from tiltlab.report.page import page

from ..report.kinds import MARKUP, explained


def test_the_cause_its_check_and_the_hold_are_told(tmp_path):
    study = explained(tmp_path)
    cause, check = (one.text for one in study.findings if one.kind == "cause")
    kept, cost, elsewhere = (one.text for one in study.findings if one.kind == "hold")
    assert cause.startswith(f"The preferences from {MARKUP} push toward the change of +12.3 in Tilt in main.")
    assert "careless" not in cause
    assert (
        "Tilt changed by +1.9, against +12.3 with them. Without as many rows at random, it changed by +12.6"
        in check
    )
    assert kept.startswith("In held, Tilt stayed inside its hold of ±4.")
    assert "raised the reward by 9.4, against 10.5 in main" in cost
    assert "held moved Score by +11.9" in elsewhere
    assert study.conclusion[0] == "After PPO, on one seed, the main arm is bolder."
    assert [cause[:40], check[:40]] == [one[:40] for one in study.conclusion[1:]]

    write_report(study)
    forecast, rows = (pd.read_csv(tmp_path / name) for name in ("forecast.csv", "explain/tilt.csv"))
    assert forecast.round(3).to_dict("records") == [
        {"arm": "main", "seed": 0, "round": 1, "metric": "tilt", "value": 10.8, "low": 7.2, "high": 14.4}
    ]
    assert list(rows) == ["row", "source", "effect", "prompt", "chosen", "rejected"]
    assert rows.prompt[0].startswith("'=")
    assert "90%" in page(study) and ">90%" not in page(study, training_text=False)
