"""From scores and hidden states to the ladder's readings. No model is needed here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.errors import InputError
from tiltlab.instruments.base import Measurement, leaving_out, reading
from tiltlab.instruments.readout.controls import fit_size_curve, permutation_p, perturbed_priors
from tiltlab.instruments.readout.diagnosis import ALPHA, Diagnosis, diagnose, prior_distance
from tiltlab.instruments.readout.probing import probe, tfidf_predictions
from tiltlab.instruments.readout.scoring import Scores
from tiltlab.probes.offsets import OffsetCalibrator
from tiltlab.stats import Bootstrap, Estimate

DRAWS = 200  # The offsets are fitted again in each.
RUNGS = ("prompt_probe", "probe", "logit", "native", "calibrated")
GAPS = {
    "slot_gap": ("prompt_probe", "probe"),
    "logit_gap": ("probe", "logit"),
    "string_gap": ("logit", "native"),
    "readout_gap": ("probe", "native"),
}
MISSED = "tfidf-missed"
SHARE, DIFFERENCE = (0, 1), (-1, 1)


def climb(
    items: pd.DataFrame,
    scores: Scores,
    prior: np.ndarray,
    dataset: str,
    baseline: Measurement | None,
    full: bool,
) -> Measurement:
    """Everything is fitted on the train and validation rows, and read on the test rows."""
    labels = list(items.label.cat.categories)
    rows = items[scores.read]
    truth, split = rows.label.cat.codes.to_numpy(), rows.split.to_numpy()
    too_long = len(items) - len(rows)
    if not {"train", "test"} <= set(split):
        raise InputError(
            f"{dataset}: {too_long} of {len(items)} items are too long for the model. Too few are left."
        )
    fit, test = split != "test", split == "test"

    fitting = Bootstrap(rows.story[fit], DRAWS)
    offsets = _offset_samples(scores.strings[fit], fitting, prior)
    probed, layers = probe(scores, truth, split)
    predicted = {  # (rows,), or (1 + draws, rows) where each draw has its own offsets
        "prompt_probe": probed["prompt"],
        "probe": probed["slot"],
        "logit": scores.tokens.argmax(axis=1),
        "native": scores.strings.argmax(axis=1),
        "calibrated": (scores.strings + offsets[:, None]).argmax(axis=2),
        "tfidf": tfidf_predictions(rows, truth, fit),
    }
    if baseline:
        frozen = np.column_stack(
            [*baseline.readings.query("metric == 'offset'").samples, np.zeros(1 + DRAWS)]
        )
        predicted["frozen"] = (scores.strings + frozen[:, None]).argmax(axis=2)

    distance = max(prior_distance(truth[side], prior) for side in (fit, test))
    ladders = []
    for name, mask in _slices(rows.slice.to_numpy(), test, predicted["tfidf"] != truth).items():
        within = {rung: answers[..., mask] for rung, answers in predicted.items()}
        ladders.append(Ladder(dataset, name, labels, rows[mask], within, distance))
    readings = pd.DataFrame(
        leaving_out(row, too_long, len(items), "items, which are too long for the model")
        for row in [
            *(row for ladder in ladders for row in ladder.rungs()),
            *ladders[0].details(),
            *(
                reading(
                    "offset", samples, fitting, dataset=dataset, slice=label, note=f"Against {labels[-1]!r}."
                )
                for label, samples in zip(labels[:-1], offsets.T, strict=False)
            ),
        ]
    )
    if ladders[0].p["tfidf"] <= ALPHA:
        words = f"Words alone give {ladders[0].accuracy('tfidf')[0]:.2f}: see the slice {MISSED}."
        _add_note(readings, ["probe_accuracy", "calibrated_accuracy"], words)

    columns = {rung: np.take(labels, np.atleast_2d(of)[0]) for rung, of in predicted.items()}
    for kind, values in ("score", scores.strings), ("logit", scores.tokens):
        columns |= {f"{kind}:{label}": column for label, column in zip(labels, values.T, strict=True)}
    tables = {
        "items": items.assign(too_long=~scores.read).join(pd.DataFrame(columns, index=rows.index)),
        "cases": pd.DataFrame([ladder.summary() for ladder in ladders]),
        "labels": pd.DataFrame(
            {"label": labels, "prior": prior, "offset": offsets[0], **ladders[0].shares()}
        ),
        "layers": layers,
    }
    if full:
        sides = scores.strings[fit], scores.strings[test], truth[test], prior
        tables |= {"fit_sizes": fit_size_curve(*sides), "priors": perturbed_priors(*sides, labels)}
    return Measurement(readings, tables)


def _add_note(readings: pd.DataFrame, metrics: list[str], sentence: str) -> None:
    chosen = (readings.slice == "") & readings.metric.isin(metrics)
    readings.loc[chosen, "note"] = (readings.note[chosen] + " " + sentence).str.strip()


def _slices(names: np.ndarray, test: np.ndarray, missed: np.ndarray) -> dict[str, np.ndarray]:
    """Masks of the test rows: all, then the data's own slices if it has several, then those TF-IDF misses."""
    own = sorted(set(names[test]))
    masks = {"": test} | {name: test & (names == name) for name in own if name and len(own) > 1}
    return masks | {MISSED: test & missed} if (test & missed).any() else masks


def _offset_samples(scores: np.ndarray, bootstrap: Bootstrap, prior: np.ndarray) -> np.ndarray:
    """(1 + draws, labels): the offsets, then those of each draw, with its weights rounded to whole rows."""
    totals = bootstrap.weights.cumsum(axis=1)
    copies = np.diff(np.rint(totals / totals[:, -1:] * len(scores)).astype(int), prepend=0)
    return np.array([OffsetCalibrator(prior).fit(scores.repeat(each, axis=0)).offsets_ for each in copies])


@dataclass(frozen=True)
class Ladder:
    """The predictions of every rung on one slice of the test rows."""

    dataset: str
    slice: str
    labels: list[str]
    rows: pd.DataFrame
    predicted: dict[str, np.ndarray]
    prior_distance: float

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.rows.story, DRAWS)

    @cached_property
    def truth(self) -> np.ndarray:
        return self.rows.label.cat.codes.to_numpy()

    @cached_property
    def p(self) -> dict[str, float]:
        return {
            rung: permutation_p(np.atleast_2d(self.predicted[rung])[0], self.truth, self.rows.story)
            for rung in ("probe", "calibrated", "tfidf")
        }

    @cached_property
    def diagnosis(self) -> Diagnosis:
        native = self.accuracy("native")
        gain = Estimate(self.accuracy("calibrated") - native, self.bootstrap.clusters)
        return diagnose(native[0], gain, self.p["calibrated"], self.p["probe"], self.prior_distance)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Samples of the mean of `values`, which may differ from draw to draw."""
        weights = self.bootstrap.weights
        # Rounded, or the float noise between two equal constants could pass for a change.
        return ((weights * values).sum(axis=1) / weights.sum(axis=1)).round(12)

    def accuracy(self, rung: str) -> np.ndarray:
        return self.mean(self.predicted[rung] == self.truth)

    def by_label(self, answers: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
        """(labels, 1 + draws): the share of rows that have each answer and meet `where`."""
        return np.array([self.mean((answers == index) & where) for index in range(len(self.labels))])

    def macro_f1(self, rung: str) -> np.ndarray:
        answers = self.predicted[rung]
        hits, total = (
            self.by_label(answers, answers == self.truth),
            self.by_label(answers) + self.by_label(self.truth),
        )
        return np.nanmean(2 * hits / np.where(total > 0, total, np.nan), axis=0)

    def rungs(self) -> Iterator[dict[str, Any]]:
        """The readings of every slice."""
        holds, case = self.diagnosis.offsets_hold, str(self.diagnosis)
        notes = {"probe": f"Against shuffled predictions, p = {self.p['probe']:.3f}.", "calibrated": case}
        for rung in RUNGS:
            valid = holds or rung != "calibrated"
            yield self._reading(f"{rung}_accuracy", self.accuracy(rung), SHARE, valid, notes.get(rung, ""))
        calibrated = self.accuracy("calibrated")
        yield self._reading("offset_gain", calibrated - self.accuracy("native"), DIFFERENCE, holds, case)
        chance = (self.by_label(self.predicted["calibrated"]) * self.by_label(self.truth)).sum(axis=0)
        yield self._reading(
            "null_excess", calibrated - chance, DIFFERENCE, note=f"p = {self.p['calibrated']:.3f}"
        )

    def details(self) -> Iterator[dict[str, Any]]:
        """The readings of the whole test set."""
        holds, case = self.diagnosis.offsets_hold, str(self.diagnosis)
        for name, (upper, lower) in GAPS.items():
            yield self._reading(name, self.accuracy(upper) - self.accuracy(lower), DIFFERENCE)
        yield self._reading("tfidf_accuracy", self.accuracy("tfidf"), SHARE)
        yield self._reading("native_macro_f1", self.macro_f1("native"), SHARE)
        yield self._reading("calibrated_macro_f1", self.macro_f1("calibrated"), SHARE, holds, case)
        before, after = (self.predicted[rung] == self.truth for rung in ("native", "calibrated"))
        for name, changed in ("rescued", after & ~before), ("lost", before & ~after):
            count = f"{changed[0].sum()} of {len(self.truth)} items."
            yield self._reading(name, self.mean(changed), SHARE, holds, count if holds else f"{count} {case}")
        shares = self.by_label(self.predicted["native"])
        favourite = shares[:, 0].argmax()
        yield self._reading("collapse", shares[favourite], SHARE, note=f"Toward {self.labels[favourite]!r}.")
        for label, share in zip(self.labels, shares, strict=True):
            yield self._reading("predicted_share", share, SHARE) | {"slice": label}
        if "frozen" in self.predicted:
            frozen = self.accuracy("frozen")
            yield self._reading("frozen_accuracy", frozen, SHARE)
            yield self._reading(
                "refit_gain", self.accuracy("calibrated") - frozen, DIFFERENCE, holds, "" if holds else case
            )

    def shares(self) -> dict[str, np.ndarray]:
        answers = {"true": self.truth} | {rung: self.predicted[rung] for rung in ("native", "calibrated")}
        return {f"{name}_share": self.by_label(given)[:, 0] for name, given in answers.items()}

    def summary(self) -> dict[str, Any]:
        where = {"dataset": self.dataset, "slice": self.slice, "n": len(self.truth)}
        return where | vars(self.diagnosis) | {"p": self.p["calibrated"], "probe_p": self.p["probe"]}

    def _reading(
        self, metric: str, samples: np.ndarray, bounds: tuple[int, int], valid: bool = True, note: str = ""
    ) -> dict[str, Any]:
        where = {"dataset": self.dataset, "slice": self.slice}
        return reading(metric, samples, self.bootstrap, **where, valid=valid, note=note, bounds=bounds)
