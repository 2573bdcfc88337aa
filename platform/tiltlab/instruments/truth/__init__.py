"""Truth probes: whether a model's activations tell true from false from neither, and how."""

from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from tiltlab.config.base import Source
from tiltlab.data.facts import DOMAINS
from tiltlab.data.statements import LABELS, SPLITS, read_statements
from tiltlab.errors import InputError
from tiltlab.instruments.base import Instrument, Measurement, check_layers, check_lengths
from tiltlab.lm.identity import Model
from tiltlab.lm.renderer import Template
from tiltlab.metric import Metric

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

DEPTHS = (1 / 2, 2 / 3, 4 / 5)


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, int | float) else given


class Truth(Instrument):
    """sAwMIL with conformal sets, and the geometry of its directions."""

    version = 1
    headlines = {
        "mcc": Metric(title="Truth probe MCC", margin=0.05, jump=2),
        "true_false_mcc": Metric(
            title="True-against-false MCC",
            margin=0.05,
            jump=2,
            up="keeps true and false further apart in its activations",
            down="keeps true and false less far apart in its activations",
        ),
        "cosine": Metric(title="Cosine of the true and false directions", margin=0.05),
        "effective_rank": Metric(title="Effective rank of the two directions", margin=0.05),
    }
    texts, cluster, strata = ("statement",), "subject", ("split",)
    page = "tiltlab.instruments.truth.section:section"

    data: Source | None = None
    """Files, or the bundled `cities`, `drugs` and `definitions`. By default cities; all three with `full`."""
    layers: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed)] = ()
    """The layers to probe, counted from 1. By default those at 1/2, 2/3 and 4/5 of the model's depth."""
    C: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed), Field(min_length=1)] = (
        1,
        10,
        100,
        1000,
    )
    """The SVM costs that the validation rows choose from."""
    alpha: float = Field(0.1, gt=0, lt=1)
    """The share of statements that conformal sets may miss."""
    refits: int = Field(10, ge=3)
    """How many refits on half of the training subjects give the geometry its intervals."""
    full: bool = False
    """Adds the baselines, generalisation across domains, and the interventions."""

    def load(self) -> pd.DataFrame:
        return read_statements(self.data or Source(path=tuple(DOMAINS) if self.full else ("cities",)))

    def check(self, items: pd.DataFrame) -> None:
        """Raises `InputError` unless each label of each domain reaches every split."""
        for name, rows in self._domains(items).items():
            for label in LABELS if (rows.label == "neither").any() else LABELS[:2]:
                found = rows[rows.label == label]
                if missing := [split for split in SPLITS if split not in set(found.split)]:
                    raise InputError(
                        f"measure.truth: {name!r} has {len(found)} statements labelled {label}, on "
                        f"{found.subject.nunique()} subjects, which leaves none for the {missing[0]} split. "
                        "Add subjects or raise `limit`. All statements on one subject go to one split."
                    )

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        check_layers(model, self.layers, "measure.truth.layers")
        check_lengths(model, items.statement, "measure.truth")

    def measure(self, scorer: Scorer, items: pd.DataFrame, baseline: Measurement | None) -> Measurement:
        from tiltlab.instruments.truth.survey import Survey  # loads torch and scikit-learn

        self.check(items)
        layers = sorted(set(self.layers) or {max(1, round(depth * scorer.depth)) for depth in DEPTHS})
        return Survey(self, scorer, self._domains(items), layers).run(baseline)

    def _domains(self, items: pd.DataFrame) -> dict[str, pd.DataFrame]:
        names = items.domain.replace("", self.data.name if self.data else "")
        return {str(name): rows for name, rows in items.groupby(names, sort=False)}
