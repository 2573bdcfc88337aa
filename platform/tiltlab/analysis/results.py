"""A study's tables, and all that follows from them."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from tiltlab.analysis.comparisons import Comparison, comparisons
from tiltlab.analysis.drift import changes, described, without_templates
from tiltlab.analysis.effects import EFFECT, effects
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.together import together
from tiltlab.analysis.verdicts import VERDICT
from tiltlab.store.manifest import Manifest
from tiltlab.store.tables import COLUMNS, SERIES


@dataclass(eq=False, repr=False)
class Results:
    """The fields are the tables of `store.tables`."""

    manifest: Manifest
    measurements: pd.DataFrame
    sampled: pd.DataFrame
    unseen: pd.DataFrame
    """Like `sampled`, of a search's choice on the items that it did not see. Empty until all are measured."""
    training: pd.DataFrame
    failures: pd.DataFrame

    @cached_property
    def readings(self) -> pd.DataFrame:
        """Every reading, with its own interval. A shared checkpoint appears under each run that lists it."""
        return self.sampled[COLUMNS]

    @cached_property
    def course(self) -> pd.DataFrame:
        """The `readings` that lie along the runs."""
        return without_templates(self.readings)

    @cached_property
    def headlines(self) -> list[Headline]:
        """The measured series that lead the report, in the instruments' order."""
        found = described(self.sampled.drop_duplicates(SERIES), self.manifest.headlines).query("headline")[
            SERIES
        ]
        series = []
        for instrument, metrics in self.manifest.headlines.items():
            for name, about in metrics.items():
                own = found[(found.instrument == instrument) & (found.metric == name)]
                for row in own.itertuples(index=False):
                    title = about.title + f" on {row.dataset}" * (own.dataset.nunique() > 1)
                    title += " ({slice})" * (bool(row.slice) and "{slice}" not in title)
                    title = title.replace("{slice}", row.slice)
                    series.append(Headline(instrument, row.dataset, row.slice, name, about, title))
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
        return self._effects[EFFECT]

    @cached_property
    def comparisons(self) -> dict[Headline, list[Comparison]]:
        one_arm = self.measurements.arm.nunique() == 1
        return {
            one: comparisons(one.of(self._changes), one.of(self._effects), one_arm, self.in_sequence)
            for one in self.headlines
        }

    @cached_property
    def baseline(self) -> str | None:
        """What the last stage drifts from."""
        checkpoints = [at for run in self.manifest.runs for at in run.checkpoints]
        return next((at.baseline for at in reversed(checkpoints) if at.baseline), None)

    @cached_property
    def together(self) -> pd.DataFrame:
        """How the headline metrics of different instruments correlate, from one checkpoint to the next."""
        return together(self.course, self.headlines)

    @property
    def in_sequence(self) -> bool:
        """Whether the checkpoints follow one another in training. Models that were only listed do not."""
        first, *others = self.manifest.runs
        return bool(others) or any(
            at.stage != "model" or at.step != place for place, at in enumerate(first.checkpoints)
        )

    def run_name(self, arm: str, seed: int) -> str:
        """The arm, with the seed if the study has several."""
        return f"{arm} (seed {seed})" if any(run.seed != seed for run in self.manifest.runs) else arm

    @cached_property
    def _changes(self) -> pd.DataFrame:
        return changes(self.sampled, self.manifest)

    @cached_property
    def _effects(self) -> pd.DataFrame:
        return effects(self.sampled, self._changes, self.manifest)
