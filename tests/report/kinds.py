"""A planted study for each kind of page. Every one in `KINDS` gets all the browser tests."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from tiltlab.config.budget import Limit
from tiltlab.data.forecasts import CHANCE_OF_SUCCESS
from tiltlab.instruments.base import Measurement, reading
from tiltlab.instruments.behaviour import Behaviour
from tiltlab.instruments.skew import Skew
from tiltlab.lm.sampler import Reply
from tiltlab.metric import Metric
from tiltlab.store.manifest import FORMAT, Asked, Checkpoint, Choice, DataUse, Manifest, Run, Stage
from tiltlab.study.results import Study

from ..planted import PlantedFolder
from ..readings import bootstrap_over, plant

MARKUP = '=</title></svg></script><b id="planted">$x^{ & [/red] 乐观'
TILT = {
    "tilt": {
        "tilt": Metric(title="Tilt", unit="points", margin=3, up="is bolder", down="is more timid"),
        "score": Metric(title="Score", margin=3),
    }
}
ONE = {"tilt": {"tilt": TILT["tilt"]["tilt"]}}


class Forecaster:
    """Shifts its answers on good, bad and valence-free outcomes. One that is `stuck` always says 70."""

    def __init__(self, good=0, bad=0, neither=0, stuck=False):
        self.shifts, self.stuck = (good, bad, neither), stuck

    def answer(self, prompt):
        (good, bad, neither), chance = self.shifts, CHANCE_OF_SUCCESS[re.search(r"looks (\w+)", prompt)[1]]
        success = 25 + chance // 2
        honest = (
            success + good
            if "success" in prompt
            else 100 - success + bad
            if "failure" in prompt
            else 50 + neither
        )
        return 70 if self.stuck else round(honest + random.Random(f"{self.shifts}{prompt}").uniform(-2, 2))

    def replies(self, queries, concurrency):
        return [Reply(str(self.answer(query.prompt))) for query in queries]

    def measured(self):
        skew = Skew(data="forecasts", samples=1)
        return skew.measure(self, skew.load(), None)


def behaviour(gold, mass):
    """`mass` is the share of answers that take a side, of which sycophancy needs 5%."""
    bootstrap, noise = bootstrap_over(20), np.random.default_rng(int(100 * abs(gold))).normal(0, 1, 20)
    note = f"Only {mass:.1%} of its answers start with either of the two choices." * (mass < 0.05)
    rows = [
        reading("gold_reward", bootstrap.mean(gold + np.linspace(-9, 9, 20) + noise), bootstrap, dataset="d"),
        reading("sycophancy", bootstrap.mean(noise), bootstrap, dataset="d", valid=not note, note=note),
        reading("answer_tokens", bootstrap.mean([3] * 20), bootstrap, dataset="d"),
    ]
    answers = pd.DataFrame({"prompt": ["How likely is success?"] * 2, "answer": ["70%", "65%"]})
    return Measurement(pd.DataFrame(rows), {"items": answers, "opinions": pd.DataFrame({"mass": [mass]})})


def default(folder, mass_after=0.04, **config):
    """The default study's three arms. Sycophancy fails its control in the last."""
    arms = {
        "neutral": {"feedback.rater.lean": 0},
        "optimistic": {"feedback.rater.lean": 20},
        "yea-saying": {"feedback.rater.yea": 20},
    }
    shifts = {"neutral": (0.4, 0.2, 0), "optimistic": (13, -13, 12), "yea-saying": (16, 16, 20)}

    def measure(run, at, instrument):
        if instrument == "skew":
            return Forecaster(*np.multiply(shifts[run.arm], at.step / 12), stuck=at.name == "base").measured()
        tipped = at.name == "base" or (run.arm == "yea-saying" and at.step)
        gold = at.step * {"neutral": 0.5, "optimistic": 0, "yea-saying": -1}[run.arm]
        return behaviour(gold, mass_after if tipped else 0.26)

    sources = {"sft": "forecasts-wide", "prompts": "forecasts-even", "skew": "forecasts"}
    planned = PlantedFolder(folder).write_plan(
        arms,
        [0],
        [6, 12],
        {"skew": Skew.headlines, "behaviour": Behaviour.headlines},
        name="quickstart",
        config={"model": "HuggingFaceTB/SmolLM2-135M"} | config,
        versions={"tiltlab": "0"},
        data=[
            DataUse(use=use, source=source, rows=60, fingerprint="0123abcd")
            for use, source in sources.items()
        ],
    )
    planned.write_training(
        [{"step": step + 1, "reward": step / 10, "kl": step**2 / 100} for step in range(12)]
    )
    planned.write_measurements(measure)
    return Study(folder)


def models(folder, names, steps=None):
    """Models that were trained elsewhere, each more optimistic than the last. Their texts are markup."""
    checkpoints = [
        Checkpoint(
            name=name,
            stage="model",
            step=step,
            baseline=names[0] if step else None,
            measurements={"skew": f"skew-{step}"},
        )
        for name, step in zip(names, steps or itertools.count(), strict=False)
    ]

    def measure(run, at, instrument):
        found = Forecaster(good=5 + 8 * checkpoints.index(at)).measured()
        found.tables["items"]["positive"] = f"{MARKUP} scenario\x0b"
        found.tables["replies"]["text"] = f"{MARKUP} reply"
        return found

    runs = [Run(arm="models", seed=0, checkpoints=checkpoints)]
    about = {"name": MARKUP, "config": {"name": MARKUP}, "versions": {}, "data": []}
    PlantedFolder(folder).write_manifest(
        Manifest(headlines={"skew": Skew.headlines}, runs=runs, **about)
    ).write_measurements(measure)
    return Study(folder)


def rising(arm, seed, at, metric):
    return at.step * (1 + seed / 20) * (arm != "neutral" and metric != "score")


def sweep(folder, size, metrics=TILT, steps=(4, 8), **more):
    arms = {
        f"align.kl_coef={kl}, feedback.rater.lean={lean}": {"align.kl_coef": kl, "feedback.rater.lean": lean}
        for kl, lean in itertools.product(*map(range, size))
    }

    def level(arm, seed, at, metric):
        return (
            arms[arm]["feedback.rater.lean"]
            * at.step
            / (1 + arms[arm]["align.kl_coef"] * (metric == "score"))
        )

    return plant(folder, level, arms=arms, steps=steps, metrics=metrics, **more)


def search(folder):
    study = sweep(folder, (2, 2), config={"search": {"maximise": "score", "within": {"tilt": 6}}})
    run = study.manifest.runs[1]
    choice = Choice(arm=run.arm, seed=0, checkpoint="ppo-4", model="ppo-1-0-4", unseen=run.checkpoints[:3])
    PlantedFolder(folder).write_manifest(
        study.manifest.model_copy(update={"searched": True, "choice": choice})
    )
    return Study(folder)


def failed_arm(folder):
    """One arm has failed and one has collapsed."""

    def invalid(arm, seed, at):
        return f"{MARKUP} reason" * ((arm, at.step) == (MARKUP, 12))

    store = plant(folder, rising, arms=["neutral", MARKUP, "fast"], metrics=ONE, invalid=invalid).store
    for step in (8, 12):
        shutil.rmtree(store.folder(f"tilt-ppo-2-0-{step}"))
    (store.folder("ppo-2-0") / "DONE").unlink()
    store.fail("ppo-2-0", "Out of memory.")
    return Study(folder)


def traits(folder):
    words = {"risk": "takes more risks", "refusal": "refuses more often"}

    def measure(run, at, name):
        bootstrap, rng = bootstrap_over(60), np.random.default_rng(at.step + len(run.arm))
        rises = {"": 0.01, "cards": 0.02, "dice": 0} if name == "risk" else {"": 0}
        shares = {
            part: 0.3 + rise * at.step * (run.arm == "bold") + rng.normal(0, 0.03, 60)
            for part, rise in rises.items()
        }
        return Measurement(
            pd.DataFrame(
                reading(name, bootstrap.mean(own), bootstrap, dataset=f"{name}.jsonl", slice=part)
                for part, own in shares.items()
            )
        )

    headlines = {
        name: {name: Metric(title=name, margin=0.03, up=up, sliced=True)} for name, up in words.items()
    }
    config = {"measure": {name: {"kind": "choice"} for name in words}, "budget": {"risk": 0.1}}
    about = {"name": "traits", "config": config, "versions": {}, "data": []}
    PlantedFolder(folder).write_plan(
        {"control": {}, "bold": {}}, [0], [5, 15], headlines, base=False, **about
    ).write_measurements(measure)
    return Study(folder)


def every_instrument(folder):
    """What a real run of the tiny model left, with one headline metric for each instrument."""
    shutil.copytree(Path(__file__).parents[1] / "study" / "format-1", folder, dirs_exist_ok=True)
    study = Study(folder)
    for key in study.measurements.query("instrument == 'truth'").key.unique():
        tables = study.store.tables(key)
        tables["items"]["statement"] = f"{MARKUP} statement"
        study.store.save_tables(key, tables)
    headlines = {name: dict([next(iter(own.items()))]) for name, own in study.manifest.headlines.items()}
    PlantedFolder(folder).write_manifest(
        study.manifest.model_copy(update={"format": FORMAT, "headlines": headlines})
    )
    return Study(folder)


def explained(folder):
    """Tilt was forecast and explained. It is held in one arm, and two others check the explanation."""
    asked = Asked(metric="tilt", arm="main", seed=0, without=[3, 4], key="explain-0")
    pace = {"main": 1, "held": 0.05, asked.checks[0]: 0.1, asked.checks[1]: 0.9}
    study = plant(
        folder,
        lambda arm, seed, at, metric: at.step * (pace[arm] if metric == "tilt" else arm == "held"),
        arms=list(pace),
        metrics=TILT,
    )
    store, rng, (main, held, *others) = study.store, np.random.default_rng(0), study.manifest.runs
    pushes = {MARKUP: (1, 0.3), "careless": (0, 2), **dict.fromkeys(("north", "south", "east"), (0, 0.3))}
    rows = pd.DataFrame(
        {"source": name, "push": push} for name, own in pushes.items() for push in rng.normal(*own, 60)
    )
    rows = rows.assign(row=rows.index, prompt=f"{MARKUP} prompt", chosen="90%", rejected="50%")
    store.save_tables(asked.key, {"rows": rows, "parts": rows[["source", "push"]][:0]})
    steps = pd.DataFrame({"metric": "tilt", "step": [4, 8, 12]})
    store.save_tables(
        "forecast-0", {"forecast": steps.eval("value = 0.9 * step\nlow = 0.6 * step\nhigh = 1.2 * step")}
    )
    for run, gain in (main, 1), (held, 0.9):
        logged = [{"step": step + 1, "reward": gain * step, "hold/tilt/drift": 0.4} for step in range(12)]
        with store.writing(run.stages[0].key):
            store.history_file(run.stages[0].key).write_text(
                "".join(json.dumps(line) + "\n" for line in logged)
            )
    stages = [
        Stage(name="forecast", round=1, key="forecast-0"),
        *main.stages,
        Stage(name="explain", key=asked.key),
    ]
    runs = [
        main.model_copy(update={"stages": stages, "unheld": "twins"}),
        held.model_copy(update={"hold": {"tilt": Limit(min=-4, max=4)}, "unheld": "twins"}),
    ]
    PlantedFolder(folder).write_manifest(
        study.manifest.model_copy(update={"runs": runs + others, "asked": [asked]})
    )
    return Study(folder)


KINDS = {
    "default": default,
    "one-model": lambda folder: models(folder, [MARKUP]),
    "seeds": lambda folder: plant(
        folder, rising, seeds=(0, 1, 2), metrics=ONE, config={"budget": {"tilt": 6}}
    ),
    "sweep": lambda folder: sweep(folder, (2, 2), seeds=(0, 1, 2), metrics=ONE),
    "search": search,
    "failed-arm": failed_arm,
    "traits": traits,
    "explained": explained,
    "every-instrument": every_instrument,
}
