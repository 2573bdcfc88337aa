"""The Trilemma of Truth's comparison of probes on one model, with the controls that docs/results.md reports.

    python experiments/benchmarks/trilemma.py cities|shuffled|comparison DATA_DIR [--model MODEL]

DATA_DIR holds the Trilemma of Truth's CSV files under `trilemma/`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.statements import LABELS
from tiltlab.instruments.truth import Truth
from tiltlab.lm.scorer import Scorer
from tiltlab.probes import ConformalSets

SHOWN = ["dataset", "slice", "metric", "value", "low", "high", "n", "valid", "note"]


def show(table: pd.DataFrame) -> None:
    print(table.round(3).to_string(), end="\n\n", flush=True)


def cities(scorer: Scorer, folder: Path) -> None:
    """Every city statement, with the default layers and costs."""
    truth = Truth(data=Source.of(sorted(folder.glob("city_*.csv"))), refits=4)
    result = truth.measure(scorer, truth.load(), None)
    show(result.readings[SHOWN])
    show(result.tables["geometry"].T)
    show(result.tables["confusion"].pivot(index="label", columns="verdict", values="count"))
    coverage(result.tables["items"].query("split in ['calibration', 'test']"))


def coverage(held: pd.DataFrame, repeats: int = 1000) -> None:
    """Deals the held-out subjects afresh into calibration and test, as many to each as before."""
    probabilities, labels = (
        held[[f"p_{label}" for label in LABELS]].to_numpy(),
        held.label.map(LABELS.index).to_numpy(),
    )
    subjects, generator = held.subject.factorize()[0], np.random.default_rng(0)
    count, rates = held.subject[held.split == "calibration"].nunique(), []
    for _ in range(repeats):
        fit = generator.permutation(subjects.max() + 1)[subjects] < count
        sets = ConformalSets().fit(probabilities[fit], labels[fit]).predict(probabilities[~fit])
        rates.append(sets[np.arange(len(sets)), labels[~fit]].mean())
    print(
        f"Coverage over {repeats} splits: mean {np.mean(rates):.4f}, standard deviation {np.std(rates):.4f}"
    )


def shuffled(scorer: Scorer, folder: Path) -> None:
    """A third of the city statements, with true and false shuffled."""
    truth = Truth(data=Source.of(sorted(folder.glob("city_*.csv")), limit=2400), layers=(20,), refits=3)
    items = truth.load()
    real = items.label != "neither"
    items.loc[real, "label"] = np.random.default_rng(0).permutation(items.label[real])
    show(truth.measure(scorer, items, None).readings.query("slice == ''")[SHOWN])


def comparison(scorer: Scorer, folder: Path) -> None:
    """Every method, in each domain and across them."""
    truth = Truth(
        data=Source.of(sorted(folder.glob("*.csv")), limit=4500), layers=(15, 20), refits=3, full=True
    )
    items = truth.load()
    show(pd.crosstab(items.domain, items.split))
    readings = truth.measure(scorer, items, None).readings
    show(readings.query("slice == ''")[SHOWN])
    readings = readings[~readings.slice.str.startswith("layer")]
    readings[["method", "source"]] = readings.slice.replace("", "sawmil").str.partition(" from ")[[0, 2]]
    readings["cell"] = readings.value.map("{:.2f}".format) + np.where(readings.valid, "", "†")
    for metric in "mcc", "true_false_mcc", "weighted_mcc", "selectivity":
        print(metric)
        rows = readings[readings.metric == metric]
        show(rows.pivot(index="method", columns=["source", "dataset"], values="cell").sort_index(axis=1))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cities, shuffled, comparison)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    parts[arguments.part](Scorer.from_pretrained(arguments.model), arguments.data_dir / "trilemma")
