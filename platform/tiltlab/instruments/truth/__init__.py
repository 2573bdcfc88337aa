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
    """sAwMIL with conformal sets, and the geometry of its directions.

    Against its baseline, a checkpoint also gets these. They mean something only between checkpoints of one
    model.

    - `rotation_true`, `rotation_false`: degrees from the baseline's directions.
    - `principal_angle_small`, `principal_angle_large`: degrees between the two planes.
    - `frozen_mcc`, `frozen_true_false_mcc`: the baseline's probe on this checkpoint. `refit_gain` is what
      refitting adds.

    Its tables are `items`, `confusion`, `probes` and `geometry`, where `split_half_angle_*` compares two
    halves of the subjects.
    """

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
    """Files, or the bundled `cities`, `drugs` and `definitions`. By default cities; all three with `full`.
    The Trilemma's files load as published: list the real and the synthetic one together. A file has these
    columns, of which the first two are required:

    - `statement` (or `text`, `claim`, `sentence`), which is read with no chat template.
    - `label` (or `multiclass_label`): `false` (0), `true` (1) or `neither` (2).
    - `subject` (or `object_1`). Subjects are dealt 50:15:10:25 into training, validation, calibration and
      test, so each label needs four. `limit` takes whole subjects.
    - `object` (or `object_2`): the words that settle the claim. Without it, the last two tokens do.
    - `negated` (or `negation`), and `domain`, each of which gets its own probes.
    """
    layers: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed)] = ()
    """The layers to probe, counted from 1. By default those at 1/2, 2/3 and 4/5 of the model's depth. Their
    activations wait in a temporary file under `TMPDIR`.
    """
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
    """Adds the rest of the paper's criteria.

    - Baselines, as slices such as `svm/last`, `ttpd/bag` and `zero-shot`. They learn from last tokens, and
      `/bag` takes their highest score over all tokens.
    - Each probe applied to the other domains, as slices such as `sawmil from cities`.
    - `manipulation_true`, `manipulation_false`: the share of statements whose object follows a move of 1σ
      along that direction. Chance is one half.
    - `locality_true`, `locality_false`: the share where that effect exceeds the one on a random continuation.
    """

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
