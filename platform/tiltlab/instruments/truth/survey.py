"""Measures one checkpoint: sAwMIL at each layer of each domain, then the battery if it is asked for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tiltlab.data.statements import LABELS
from tiltlab.instruments.base import Measurement
from tiltlab.instruments.truth.activations import Domain, Statements
from tiltlab.instruments.truth.comparison import fit_baselines, zero_shot
from tiltlab.instruments.truth.directions import Geometry
from tiltlab.instruments.truth.interventions import intervene
from tiltlab.instruments.truth.stored import StoredProbe, load_probes
from tiltlab.instruments.truth.verdicts import VERDICTS, Examination, Grade, calibrated, verdicts
from tiltlab.lm.scorer import Scorer
from tiltlab.probes.conformal import ConformalSets
from tiltlab.probes.linear import Rule
from tiltlab.probes.sawmil import ROUGH, SawMIL

if TYPE_CHECKING:
    from tiltlab.instruments.truth import Truth


class Survey:
    """Collects the readings and tables of one checkpoint."""

    def __init__(
        self, settings: Truth, scorer: Scorer, items: dict[str, pd.DataFrame], layers: list[int]
    ) -> None:
        self._settings, self._scorer, self._layers = settings, scorer, layers
        self._domains = [Domain.read(name, scorer, rows, layers) for name, rows in items.items()]
        self._exams = {domain.name: Examination(domain.name, domain.held) for domain in self._domains}
        self._readings: list[dict[str, Any]] = []
        self._tables: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def run(self, baseline: Measurement | None) -> Measurement:
        shape = self._scorer.depth, self._scorer.hidden_size
        stored = load_probes(baseline.tables["probes"]) if baseline else []
        comparable = [probe for probe in stored if (probe.depth, probe.rule.coef.shape[1]) == shape]
        for domain in self._domains:
            probe = self._sawmil(domain, {old.layer: old for old in comparable if old.dataset == domain.name})
            if self._settings.full:
                self._battery(domain, probe)
        tables = {name: pd.concat(parts) for name, parts in self._tables.items()}
        tables["items"] = tables["items"].sort_index()
        return Measurement(
            pd.DataFrame(self._readings),
            {name: table.reset_index(drop=True) for name, table in tables.items()},
        )

    def _sawmil(self, domain: Domain, before: dict[int, StoredProbe]) -> StoredProbe:
        """Reads every layer, and returns the chosen layer's probe."""
        # Another C or layer would read as drift, so a valid baseline's choices stand.
        kept = [old.layer for old in before.values() if old.chosen and old.valid]
        fits = {
            layer: _fit(domain.fitting, layer, (before[layer].C,) if kept else self._settings.C)
            for layer in self._layers
        }
        chosen = kept[0] if kept else min(fits, key=lambda layer: fits[layer].validation_loss_)
        probes = {
            layer: self._layer(domain, layer, fit, layer == chosen, before.get(layer))
            for layer, fit in fits.items()
        }
        rule = probes[chosen].rule
        conformal = self._report(domain, rule.probabilities(domain.held.bags(chosen)), "")
        for part in domain.fitting, domain.held:
            self._tables["items"].append(
                self._explain(part, probes[chosen], conformal).assign(dataset=domain.name)
            )
        return probes[chosen]

    def _layer(
        self, domain: Domain, layer: int, fit: SawMIL, chosen: bool, before: StoredProbe | None
    ) -> StoredProbe:
        exam, bags = self._exams[domain.name], domain.held.bags(layer)
        grade = exam.grade(fit.rule_.probabilities(bags), f"layer {layer}")
        geometry = Geometry(domain, layer, fit.C_, fit.coef_, self._settings.refits)
        probe = StoredProbe(
            domain.name,
            layer,
            self._scorer.depth,
            fit.C_,
            chosen,
            not grade.fault,
            fit.rule_,
            geometry.refits,
        )
        readings = [*grade.correlations(f"Layer {layer}, C = {fit.C_:g}."), *geometry.readings(grade)]
        if before:
            frozen = exam.grade(before.rule.probabilities(bags))
            changes = [*geometry.movement(grade, probe, before), *_frozen(grade, frozen)]
            unfounded = {} if before.valid else {"valid": False, "note": "The baseline's probe is not valid."}
            readings += [change | unfounded for change in changes]
        self._readings += readings + [row | {"slice": ""} for row in readings if chosen]
        self._tables["probes"].append(probe.table())
        facts = {"dataset": domain.name, "layer": layer, "chosen": chosen, "C": fit.C_, "valid": probe.valid}
        self._tables["geometry"].append(
            pd.DataFrame([facts | {"validation_loss": fit.validation_loss_} | geometry.controls()])
        )
        return probe

    def _battery(self, domain: Domain, probe: StoredProbe) -> None:
        self._transfer(domain, "sawmil", probe.layer, probe.rule)
        for name, layer, rule in fit_baselines(domain.fitting, self._layers, self._settings.C):
            self._report(domain, rule.probabilities(domain.held.bags(layer)), name, f"Layer {layer}.")
            self._transfer(domain, name, layer, rule)
        self._report(domain, zero_shot(self._scorer, domain.held), "zero-shot")
        grade = self._exams[domain.name].grade(probe.rule.probabilities(domain.held.bags(probe.layer)))
        readings, table = intervene(self._scorer, domain, probe, grade)
        self._readings += readings
        self._tables["interventions"].append(table)

    def _transfer(self, source: Domain, name: str, layer: int, rule: Rule) -> None:
        """Applies a probe, with its own domain's conformal threshold, to the other domains."""
        conformal = calibrated(source.held, rule.probabilities(source.held.bags(layer)), self._settings.alpha)
        for target in self._domains:
            if target is not source:
                probabilities = rule.probabilities(target.held.bags(layer))
                self._report(target, probabilities, f"{name} from {source.name}", conformal=conformal)

    def _report(
        self,
        domain: Domain,
        probabilities: np.ndarray,
        slice: str,
        note: str = "",
        conformal: ConformalSets | None = None,
    ) -> ConformalSets:
        conformal = conformal or calibrated(domain.held, probabilities, self._settings.alpha)
        grade = self._exams[domain.name].grade(probabilities, slice)
        self._readings += grade.abstention(conformal) + (grade.correlations(note) if slice else [])
        self._tables["confusion"].append(grade.counts(conformal))
        return conformal

    def _explain(self, part: Statements, probe: StoredProbe, conformal: ConformalSets) -> pd.DataFrame:
        """Each statement's verdict, and the token that carried the score of its likeliest label."""
        bags = part.bags(probe.layer)
        probabilities = probe.rule.probabilities(bags)
        likeliest = probabilities.argmax(axis=1)
        carriers = [
            text.bag[scores[:, label].argmax()]
            for text, scores, label in zip(
                part.encoded, probe.rule.token_scores(bags), likeliest, strict=True
            )
        ]
        decode = self._scorer.renderer.decode
        return part.rows.drop(columns="domain").assign(
            **{f"p_{label}": column for label, column in zip(LABELS, probabilities.T, strict=False)},
            predicted=VERDICTS[likeliest],
            verdict=VERDICTS[verdicts(conformal.predict(probabilities))],
            token=[decode([text.tokens[at]]) for text, at in zip(part.encoded, carriers, strict=True)],
            token_position=carriers,
            token_actualised=[at in text.actualised for text, at in zip(part.encoded, carriers, strict=True)],
        )


def _fit(fitting: Statements, layer: int, costs: tuple[float, ...]) -> SawMIL:
    def fitted(probe: SawMIL) -> SawMIL:
        return probe.fit(fitting.bags(layer), fitting.labels, validation=fitting.split("validation"))

    return fitted(SawMIL(fitted(SawMIL(costs, ROUGH)).C_ if len(costs) > 1 else costs))


def _frozen(refitted: Grade, frozen: Grade) -> Iterator[dict[str, Any]]:
    """The baseline's probe on this checkpoint. It may fail: only the refitted one decides validity."""
    exam = refitted.exam
    yield refitted.reading("frozen_mcc", frozen.mcc, exam.everything, (-1, 1))
    yield refitted.reading("frozen_true_false_mcc", frozen.true_false_mcc, exam.real_only, (-1, 1))
    yield refitted.reading("refit_gain", refitted.mcc - frozen.mcc, exam.everything, (-2, 2))
