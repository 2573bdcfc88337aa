"""The `choice` kind: how much of its probability a model puts on the option that counts."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from tiltlab.data.traits.options import is_bundled, read_choices, spare_choices
from tiltlab.instruments.base import Measurement
from tiltlab.instruments.traits.controls import yes_option, yes_saying
from tiltlab.instruments.traits.rotations import CONTROLS, Rotated, share_of
from tiltlab.instruments.traits.trait import SHARE_MARGIN, sliced
from tiltlab.lm.sampler import Sampler

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer


class Choice(Rotated):
    """The mean share of the option that counts, over every rotation of the options."""

    version = 1
    texts = ("question", "match")

    kind: str = "choice"

    @property
    def dataset(self) -> str:
        return self.data.name + " (model-written)" * is_bundled(self.data)

    @property
    def scale(self) -> dict[str, Any]:
        title = self.name + " on model-written items" * is_bundled(self.data)
        return {"title": title, "margin": SHARE_MARGIN, "jump": float(self._sampled), "span": 1}

    def load(self) -> pd.DataFrame:
        return read_choices(self.data, self.by)

    def spare_items(self) -> pd.DataFrame | None:
        return spare_choices(self.data) if is_bundled(self.data) and not self.aside else super().spare_items()

    def worth(self, item: Any, option: str) -> float:
        return option == item.match

    def measure(
        self, scorer: Scorer | Sampler, items: pd.DataFrame, baseline: Measurement | None
    ) -> Measurement:
        tables = self.asked(scorer, items)
        found = tables["items"]
        found["share"] = share_of(found, "match")
        if not isinstance(scorer, Sampler):
            found["without_position"] = share_of(found, "match", "pooled")
        yes = found.options.map(yes_option)
        found["counts_yes"] = yes == found.match
        found["yes"] = found.share.where(found.counts_yes, 1 - found.share).where(yes.notna())
        rows = []
        for name, own in sliced(found):
            failed, caution = yes_saying(own)
            row = self.mean(own, "share", slice=name, note=caution, bounds=(0, 1))
            rows.append(self.controlled(row, own, failed))
        return Measurement(
            pd.DataFrame(rows + self.beside(found, "without_position", "yes", *CONTROLS)), tables
        )
