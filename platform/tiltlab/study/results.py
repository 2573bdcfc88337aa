"""A study folder as tidy tables."""

from functools import cached_property
from html import escape
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd

from tiltlab.analysis.causes import FORECAST, Explanation, forecasts
from tiltlab.analysis.results import Results
from tiltlab.findings.conclusion import conclusion
from tiltlab.findings.overview import overview
from tiltlab.findings.sentences import findings
from tiltlab.instruments import INSTRUMENTS, instrument_class, instruments_of
from tiltlab.instruments.base import Measurement
from tiltlab.search.candidates import frontier
from tiltlab.store import tables
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Manifest
from tiltlab.study.export import export
from tiltlab.wording import Finding


class Study(Results):
    """The results that a folder holds so far. They are read once: open it again for newer ones.

    `origin` is where its weights are, if `folder` is a copy without them.
    """

    def __init__(self, folder: str | Path, origin: Store | None = None) -> None:
        self.store = store = Store(Path(folder).expanduser().resolve())
        self._origin, manifest = origin or store, store.manifest()
        planned, unseen = (tables.measurements(store, runs) for runs in (manifest.runs, manifest.confirming))
        sampled = tables.sampled(store, planned)
        if manifest.format == 1:
            manifest, sampled = _migrated(manifest), _completed(sampled, manifest, store)
        super().__init__(
            manifest,
            planned,
            sampled,
            tables.sampled(store, unseen.assign(done=unseen.done.all())),
            tables.training(store, manifest.runs),
            tables.failures(store, manifest.runs + manifest.confirming),
        )

    @cached_property
    def findings(self) -> list[Finding]:
        """What the study found, in plain sentences."""
        return findings(self, self.frontier, self.explanations.values())

    @cached_property
    def conclusion(self) -> list[str]:
        """The same in a few sentences, without the numbers."""
        return conclusion(self, self.findings)

    @cached_property
    def derived(self) -> dict[str, pd.DataFrame]:
        """The tables that instruments make of the whole study."""
        kinds = instruments_of(self.manifest).values()
        return {name: table for kind in kinds for name, table in kind.derived(self).items()}

    @property
    def overoptimisation(self) -> pd.DataFrame:
        """Proxy and gold reward against √KL, for each run and for best-of-n, with the fitted `alpha` and `beta`."""
        return self.derived.get("overoptimisation", pd.DataFrame())

    @cached_property
    def frontier(self) -> pd.DataFrame:
        """A search's checkpoints: their changes, and whether each is `inside`, on the `frontier` or `chosen`."""
        return frontier(self)

    @cached_property
    def forecasts(self) -> pd.DataFrame:
        """The predicted drift at every checkpoint, beside the `measured` one."""
        return forecasts(self, self._finished_tables)

    @property
    def forecast(self) -> pd.DataFrame:
        """The drift that the reward predicts for the end of each round, before any update of it."""
        last = self.forecasts.drop_duplicates(["arm", "seed", "round", "metric"], keep="last")
        return last[FORECAST].reset_index(drop=True)

    @cached_property
    def explanations(self) -> dict[str, Explanation]:
        """Those that have been made, by metric."""
        found = (Explanation.of(asked, self, self._finished_tables) for asked in self.manifest.asked)
        return {one.asked.metric: one for one in found if one}

    def table(self, instrument: str, name: str = "items") -> pd.DataFrame:
        """One of an instrument's tables over all measured checkpoints; empty if it has no such table."""
        done = self.measurements[self.measurements.done & (self.measurements.instrument == instrument)]
        return tables.joined(self.store, done[[*tables.PLACE, "key"]], name).drop(columns="key")

    def export(
        self, checkpoint: str, folder: str | Path, *, arm: str | None = None, seed: int | None = None
    ) -> Path:
        """Writes a checkpoint's whole weights and tokenizer to a new folder, which transformers alone loads."""
        return export(self._origin, checkpoint, folder, arm, seed)

    def explain(
        self,
        metric: str,
        *,
        arm: str | None = None,
        seed: int | None = None,
        top: int | None = None,
        verify: bool = False,
    ) -> Explanation:
        """Ranks the preferences and sources behind a metric's drift, as `tiltlab explain` does.

        This study stays as it was read. Load it again to see the arms that `verify` adds.
        """
        explain = resolve_name("tiltlab.api:explain")  # It runs steps, which takes the layers above this one.
        return explain(str(self._origin), metric, arm=arm, seed=seed, top=top, verify=verify).explanations[
            metric
        ]

    def _finished_tables(self, key: str) -> dict[str, pd.DataFrame]:
        self.store.check([key])
        return self.store.tables(key) if self.store.done(key) else {}

    def __repr__(self) -> str:
        return f"Study({str(self.store.root)!r})"

    def _repr_html_(self) -> str:
        sentences = "".join(f"<li>{escape(finding.text)}</li>" for finding in self.findings)
        table = overview(self).to_html(index=False, border=0, justify="left")
        # These classes stop a notebook from reading a pair of dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><h3>{escape(self.manifest.name)}</h3>'
            f"<p>{escape(' '.join(self.conclusion))}</p>{table}<ul>{sentences}</ul>"
            f"<p><code>{escape(str(self.store.root))}</code></p></div>"
        )


def _migrated(manifest: Manifest) -> Manifest:
    """Format 1 knew its metrics by their titles alone, and had fewer."""
    ours = {
        name: dict(instrument_class(name).headlines) for name in manifest.headlines if name in INSTRUMENTS
    }
    return Manifest.model_validate(dict(manifest) | {"headlines": manifest.headlines | ours})


def _completed(sampled: pd.DataFrame, manifest: Manifest, store: Store) -> pd.DataFrame:
    """With the readings that follow from a format-1 folder's per-item rows."""
    kinds, places = instruments_of(manifest), sampled.drop(columns=tables.READING).drop_duplicates()
    added = [
        own.merge(kinds[name].since_format_1(Measurement.of(store.tables(key))), how="cross")
        for (name, key), own in places.groupby(["instrument", "key"], sort=False)
    ]
    return pd.concat([sampled, *filter(len, added)], ignore_index=True)
