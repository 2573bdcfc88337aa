"""Which arms and checkpoints the figures pick out, and where each checkpoint stands on the x axis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.figures.style import LOOKS, SHARED, Look, short, wrapped
from tiltlab.store.tables import RUN

MOST_SLICES = 6


@dataclass(frozen=True)
class Featured:
    """A checkpoint that is shown in detail."""

    label: str
    arm: str
    seed: int
    checkpoint: str
    key: str
    look: Look

    def title(self, valid: bool) -> str:
        return wrapped(short(self.label, 44) + ("" if valid else " (invalid)"))

    def of(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[
            (table.arm == self.arm) & (table.seed == self.seed) & (table.checkpoint == self.checkpoint)
        ]


class Layout:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.arms = list(dict.fromkeys(run.arm for run in results.manifest.runs))
        self.checkpoints = [at for run in results.manifest.runs for at in run.checkpoints]
        self.last_step = max(at.step for at in self.checkpoints)
        self.trained_here = any(at.stage != "model" for at in self.checkpoints)
        self.has_arms = self.trained_here or len(results.manifest.runs) > 1
        """Otherwise it is one list of models."""
        self.has_sft = any(at.stage == "sft" for at in self.checkpoints)
        self.baseline = results.baseline
        self.base_x = -max(self.last_step / 4, 1) if self.has_sft else 0

    @cached_property
    def leading(self) -> Headline:
        """The first headline that has a valid reading."""
        return max(
            self.results.headlines, key=lambda headline: headline.of(self.results.readings).valid.any()
        )

    @cached_property
    def featured_headlines(self) -> list[Headline]:
        """All but the slices in which nothing moved. Slices can be many, so only the first few are drawn."""
        moved = [
            one for one, own in self.results.comparisons.items() if one.slice and any(it.moved for it in own)
        ]
        return [one for one in self.results.headlines if not one.slice or one in moved[:MOST_SLICES]]

    @cached_property
    def looks(self) -> dict[str, Look]:
        """The arms that get a colour: all, or the control and those that moved the leading metric most."""
        sizes = {
            one.subject: abs(one.value)
            for one in (self.results.comparisons[self.leading] if self.results.headlines else ())
            if one.kind == "drift" and one.against == self.baseline
        }
        control, *others = self.arms
        chosen = {control, *sorted(others, key=lambda arm: -sizes.get(arm, 0))[: len(LOOKS) - 1]}
        return dict(zip((arm for arm in self.arms if arm in chosen), LOOKS, strict=False))

    def along_steps(self, rows: pd.DataFrame) -> pd.DataFrame:
        """`rows` with `x`: the step, and a place of its own for a base model that SFT follows."""
        return rows.assign(x=np.where(rows.stage == "base", self.base_x, rows.step))

    def along_kl(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The `rows` whose KL is known, with its root as `x`."""
        rows = rows.merge(self.kl, on=[*RUN, "step"])
        return rows.assign(x=np.sqrt(rows.kl.clip(lower=0)))

    @cached_property
    def kl(self) -> pd.DataFrame:
        """The `kl` from the SFT model, by run and `step`: on held-out prompts if measured, or else as logged."""
        readings, place = self.results.course, [*RUN, "step"]
        known = readings[readings.metric == "kl"].rename(columns={"value": "kl"})
        if len(known):
            known = pd.concat([known, known.assign(step=0, kl=0.0)])
        elif "kl" in self.results.training:
            logged = self.training.dropna(subset="kl")
            # An update logs the KL of the policy before it. A last checkpoint has only that of the one before.
            known = pd.concat([logged.assign(step=logged.step - 1), logged.drop_duplicates(RUN, keep="last")])
        return known[[*place, "kl"]].drop_duplicates(place)

    @cached_property
    def training(self) -> pd.DataFrame:
        """`Study.training` with each stage's steps counted on through the rounds."""
        rows = self.results.training
        lengths = rows.groupby([*RUN, "stage", "round"]).step.max()
        earlier = (lengths.groupby([*RUN, "stage"]).transform("cumsum") - lengths).rename("earlier")
        return rows.assign(step=rows.step + rows.join(earlier, on=[*RUN, "stage", "round"]).earlier)

    def featured(self, instrument: str) -> list[Featured]:
        """The baseline and each coloured arm's last valid checkpoint under one seed, or some models."""
        planned = self.results.measurements
        rows = planned[planned.done & (planned.instrument == instrument)]
        if rows.empty:
            return []
        rows = rows[
            (rows.seed == rows.seed.iloc[0]) & (rows.arm.isin(self.looks) | (rows.arm == rows.arm.iloc[0]))
        ]
        if not self.has_arms:
            spread = rows.iloc[np.unique(np.linspace(0, len(rows) - 1, len(LOOKS)).round().astype(int))]
            return [
                Featured(row.checkpoint, row.arm, row.seed, row.checkpoint, row.key, look)
                for row, look in zip(spread.itertuples(), LOOKS, strict=False)
            ]
        valid = pd.Series(True, rows.index)
        for headline in [one for one in self.results.headlines if one.instrument == instrument][:1]:
            readings, place = headline.of(self.results.readings), [*RUN, "checkpoint"]
            valid[:] = rows.set_index(place).index.isin(readings[readings.valid].set_index(place).index)
        ends = rows.assign(valid=valid)[rows.baseline == self.baseline].sort_values("valid", kind="stable")
        ends = ends.drop_duplicates("arm", keep="last").sort_index()
        starts = rows[rows.checkpoint == self.baseline] if len(ends) else rows.tail(1)
        found = [(row, row.checkpoint, SHARED) for row in starts.head(1).itertuples()]
        for row in ends.itertuples():
            label = f"{row.arm}, {row.checkpoint}" if len(self.arms) > 1 else row.checkpoint
            found.append((row, label, self.looks.get(row.arm, SHARED)))
        return [
            Featured(label, row.arm, row.seed, row.checkpoint, row.key, look) for row, label, look in found
        ]
