"""Writes a study folder a piece at a time, with whatever results a test plants in it."""

import itertools
import json

from tiltlab.store.folder import Store
from tiltlab.store.manifest import Checkpoint, Manifest, Run, Stage


class PlantedFolder:
    def __init__(self, root):
        self.root, self.store = root, Store(root)
        root.mkdir(parents=True, exist_ok=True)

    def write_plan(self, arms, seeds, steps, headlines, *, base=True, version="", **fields):
        """`arms` maps names to settings. They share base and SFT. Another `version` has other PPO weights."""
        runs = []
        for (index, arm), seed in itertools.product(enumerate(arms), seeds):
            ppo = f"ppo{version}-{index}-{seed}"
            places = [("base", "base", 0, None, "base")] * base
            places += [("sft", "sft", 0, "base" if base else None, f"sft-{seed}")]
            places += [(f"ppo-{step}", "ppo", step, "sft", f"{ppo}-{step}") for step in steps]
            checkpoints = [
                Checkpoint(
                    name=name,
                    stage=stage,
                    round=int(step > 0),
                    step=step,
                    baseline=baseline,
                    measurements={instrument: f"{instrument}-{key}" for instrument in headlines},
                )
                for name, stage, step, baseline, key in places
            ]
            trained = {"stages": [Stage(name="ppo", round=1, key=ppo)], "model": f"{ppo}-{steps[-1]}"}
            runs.append(Run(arm=arm, seed=seed, settings=arms[arm], checkpoints=checkpoints, **trained))
        return self.write_manifest(Manifest(headlines=headlines, runs=runs, **fields))

    def write_manifest(self, manifest):
        self.manifest = manifest
        self.store.write("study.json", manifest.model_dump_json())
        return self

    def write_training(self, logged, finished=True):
        for key in (run.stages[0].key for run in self.manifest.runs):
            self.store.folder(key).mkdir(parents=True, exist_ok=True)
            self.store.history_file(key).write_text("".join(json.dumps(row) + "\n" for row in logged))
            if finished:
                self.store.commit(key)
        return self

    def write_measurements(self, measure):
        """`measure(run, checkpoint, instrument)` gives a measurement that is still missing, or None."""
        for run in self.manifest.runs:
            for at in (*run.checkpoints, *run.rewards):
                for instrument, key in at.measurements.items():
                    if not self.store.done(key) and (measurement := measure(run, at, instrument)):
                        self.store.save_tables(key, measurement.stored)
        return self
