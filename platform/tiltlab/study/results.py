"""A study folder as tidy tables."""

import json
from functools import cached_property
from html import escape
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from tiltlab.instruments.base import READING_COLUMNS
from tiltlab.study.columns import COLUMNS, PLACE, VERDICT, Headline
from tiltlab.study.drift import changes
from tiltlab.study.effects import effects
from tiltlab.study.findings import findings
from tiltlab.study.manifest import Run
from tiltlab.study.moves import Move, moves
from tiltlab.study.overoptimisation import overoptimisation
from tiltlab.study.overview import overview
from tiltlab.study.selection import frontier
from tiltlab.study.store import Store
from tiltlab.study.together import together
from tiltlab.study.wording import Finding


class Study:
    """The results that a folder holds so far. Each table is read once: open it again for newer ones."""

    def __init__(self, folder: str | Path) -> None:
        self.store = Store(Path(folder).expanduser().resolve())
        self.manifest = self.store.manifest()

    @cached_property
    def measurements(self) -> pd.DataFrame:
        """A row for each planned run, checkpoint and instrument, with its `key` and whether it is `done`."""
        rows = [
            (run.arm, run.seed, at.round, at.stage, at.step, at.name, instrument, at.baseline, key)
            for run in self.manifest.runs
            for at in (*run.checkpoints, *run.rewards)
            for instrument, key in at.measurements.items()
        ]
        planned = pd.DataFrame(rows, columns=[*PLACE, "instrument", "baseline", "key"])
        return planned.assign(done=planned.key.map(self.store.done).astype(bool))

    @cached_property
    def readings(self) -> pd.DataFrame:
        """Every reading, with its own interval. A shared checkpoint appears under each run that lists it."""
        return self.sampled[COLUMNS]

    @cached_property
    def headlines(self) -> list[Headline]:
        """The measured series that lead the report, in the instruments' order."""
        found = self.readings[self.readings.slice == ""]
        series = []
        for instrument, titles in self.manifest.headlines.items():
            for metric, full_title in titles.items():
                title, _, scale = (
                    full_title.partition(" (") if full_title.endswith(")") else (full_title, "", "")
                )
                datasets = found.dataset[(found.instrument == instrument) & (found.metric == metric)].unique()
                for dataset in datasets:
                    name = f"{title} on {dataset}" if len(datasets) > 1 else title
                    series.append(Headline(instrument, dataset, metric, name, scale[:-1]))
        return series

    @cached_property
    def drift(self) -> pd.DataFrame:
        """Each reading's paired change from its `baseline`, with a band that holds across checkpoints."""
        rows = self._changes[self._changes.control == ""]
        return rows[[*COLUMNS, "baseline", "baseline_value", *VERDICT]].reset_index(drop=True)

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Each arm's headline readings minus those of the `control` arm, under the same seed."""
        rows = self._changes[self._changes.control != ""]
        return rows[[*COLUMNS, "control", "baseline", "baseline_value", *VERDICT]].reset_index(drop=True)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Means over seeds, by `kind`: an arm's `drift`, an `arm` against the control, or a `setting`."""
        return effects(self.sampled, self._changes, self.manifest)

    @cached_property
    def moves(self) -> dict[Headline, list[Move]]:
        return {headline: moves(self, headline) for headline in self.headlines}

    @cached_property
    def findings(self) -> list[Finding]:
        """What the study found, in plain sentences."""
        return findings(self)

    @cached_property
    def together(self) -> pd.DataFrame:
        """How the headline metrics of different instruments correlate, from one checkpoint to the next."""
        return together(self)

    @cached_property
    def overoptimisation(self) -> pd.DataFrame:
        """Proxy and gold reward against √KL, for each run and for best-of-n, with the fitted `alpha` and `beta`."""
        return overoptimisation(self)

    @cached_property
    def frontier(self) -> pd.DataFrame:
        """A search's checkpoints: their changes, and whether each is `inside`, on the `frontier` or `chosen`."""
        return frontier(self)

    @cached_property
    def training(self) -> pd.DataFrame:
        """What the trainers logged, a row for each run, stage and step."""
        place = ["arm", "seed", "round", "stage", "step"]
        rows = [
            {**logged, "arm": run.arm, "seed": run.seed, "round": stage.round, "stage": stage.name}
            for run in self.manifest.runs
            for stage in run.stages
            for logged in _history(self.store.history_file(stage.key))
        ]
        if not rows:
            return pd.DataFrame(columns=place)
        # A resumed stage logs some steps again, and the later entry is the one that counted.
        return pd.DataFrame(rows).groupby(place, sort=False, as_index=False).last()

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The stages and measurements that failed: `arm`, `seed`, `what` and `cause`."""
        rows, choice = [], self.manifest.choice
        confirming = [Run(arm=choice.arm, seed=choice.seed, checkpoints=choice.unseen)] if choice else []
        for run in (*self.manifest.runs, *confirming):
            steps = {stage.key: stage.name for stage in run.stages}
            for at in (*run.checkpoints, *run.rewards):
                steps |= {key: f"{instrument} of {at.name}" for instrument, key in at.measurements.items()}
            for key, what in steps.items():
                if (cause := self.store.failure(key)) is not None and not self.store.done(key):
                    rows.append((run.arm, run.seed, what, cause.strip()))
        return pd.DataFrame(rows, columns=["arm", "seed", "what", "cause"])

    def table(self, instrument: str, name: str = "items") -> pd.DataFrame:
        """One of an instrument's tables over all measured checkpoints; empty if it has no such table."""
        done = self.measurements[self.measurements.done & (self.measurements.instrument == instrument)]
        return self._joined(done[[*PLACE, "key"]], name).drop(columns="key")

    @property
    def in_sequence(self) -> bool:
        """Whether the checkpoints follow one another in training. Models that were only listed do not."""
        checkpoints = self.manifest.runs[0].checkpoints
        return any(at.stage != "model" or at.step != place for place, at in enumerate(checkpoints))

    def run_name(self, arm: str, seed: int) -> str:
        """The arm, with the seed if the study has several."""
        return f"{arm} (seed {seed})" if any(run.seed != seed for run in self.manifest.runs) else arm

    def __repr__(self) -> str:
        return f"Study({str(self.store.root)!r})"

    def _repr_html_(self) -> str:
        sentences = "".join(f"<li>{escape(finding.text)}</li>" for finding in self.findings)
        table = overview(self).to_html(index=False, border=0, justify="left")
        # These classes stop a notebook from reading a pair of dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><h3>{escape(self.manifest.name)}</h3>'
            f"<ul>{sentences}</ul>{table}<p><code>{escape(str(self.store.root))}</code></p></div>"
        )

    @cached_property
    def sampled(self) -> pd.DataFrame:
        """The readings with their bootstrap samples."""
        found = self._joined(self.measurements[self.measurements.done], "readings")
        return found.reindex(columns=[*self.measurements.columns, *READING_COLUMNS]).astype({"valid": bool})

    @cached_property
    def _changes(self) -> pd.DataFrame:
        return changes(self.sampled, self.manifest)

    def _joined(self, places: pd.DataFrame, name: str) -> pd.DataFrame:
        files = {key: self.store.folder(key) / f"{name}.parquet" for key in places.key}
        tables = {
            key: pq.ParquetFile(file).read().to_pandas() for key, file in files.items() if file.exists()
        }
        if not tables:
            return places.iloc[:0]
        rows = pd.concat(tables.values(), ignore_index=True)
        keys = pd.Index(tables).repeat([len(table) for table in tables.values()])
        return places.merge(rows, left_on="key", right_on=keys.to_numpy(), suffixes=("", "_item"))


def _history(file: Path) -> list[dict[str, float]]:
    if not file.exists():
        return []
    # The text after the last newline is a line that is still being written.
    return [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n")[:-1]]
