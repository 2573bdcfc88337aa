"""The `lm-eval` kind: a task of lm-evaluation-harness, with a row for each of its items."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import redirect_stderr
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from tiltlab.config.base import locate
from tiltlab.data.traits.table import limited
from tiltlab.errors import InputError, suggest
from tiltlab.instruments.base import Measurement, check_lengths, leaving_out
from tiltlab.instruments.traits.trait import SHARE_MARGIN, Trait, sliced
from tiltlab.lm.identity import Model
from tiltlab.lm.renderer import Template

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

KEY = ["task", "doc"]


class Task(Trait):
    """The task's own metric. `by` is a field of its documents, or `task` for the members of a group.

    It needs the `lm-eval` extra, and local weights. Tasks that run a model's code are refused.
    """

    version = 1
    texts = ("text",)

    kind: str = "lm-eval"
    task: str
    """The name of a task or group, or a task's YAML file. Every node must see that file and its data."""
    metric: str | None = None
    """The task's metric to read, by default its first. It must be a mean over items, which perplexity and F1
    are not. Set `margins` for one that is no share.
    """
    filter: str | None = None
    """The task's filter of answers, by default its first."""
    fewshot: NonNegativeInt | None = None
    """The examples in each prompt. By default the task's own number."""
    limit: PositiveInt | None = None
    """Keep at most this many items, drawn at random and the same every time."""

    @field_validator("task")
    @classmethod
    def _located(cls, task: str, info: ValidationInfo) -> str:
        is_file = task.endswith((".yaml", ".yml"))
        return locate(task, (info.context or {}).get("data_dir", Path())) if is_file else task

    @property
    def dataset(self) -> str:
        return Path(self.task).name.removesuffix(".yaml").removesuffix(".yml")

    @property
    def scale(self) -> dict[str, Any]:
        return {"margin": SHARE_MARGIN, "jump": 1}

    def load(self) -> pd.DataFrame:
        loaded = self._loaded()
        for name, group in loaded["groups"].items():
            if not all(one.weight_by_size for one in group.aggregate_metric_list or ()):
                raise InputError(
                    f"measure.{self.name}: {name} is no mean over its items. Name one of its tasks."
                )
        items = pd.DataFrame(
            item for name, task in loaded["tasks"].items() for item in self._items(name, task)
        )
        if self.by and not items["slice"].any():
            raise InputError(f"measure.{self.name}.by: the documents of {self.dataset} have no {self.by!r}.")
        # An edited file, or another release, may score the same texts in another way.
        definition = Path(self.task).read_bytes() if Path(self.task).is_file() else b""
        digest = hashlib.sha256(definition + version("lm_eval").encode()).hexdigest()[:16]
        return limited(items.assign(definition=digest), self.limit)

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        for room, own in items.groupby("room"):
            check_lengths(model, own.requests.explode(), f"measure.{self.name}", answer=room)

    def measure(self, scorer: Scorer, items: pd.DataFrame, baseline: Measurement | None) -> Measurement:
        from lm_eval.evaluator import evaluate

        from tiltlab.instruments.traits.harness import ScorerLM

        docs = {name: sorted(own.doc.tolist()) for name, own in items.groupby("task")}
        tasks = {name: task for name, task in self._loaded()["tasks"].items() if name in docs}
        model = ScorerLM(scorer, greedy=any(map(_reads_greedy, tasks.values())))
        samples = evaluate(model, {"tasks": tasks}, samples=docs, bootstrap_iters=0)["samples"]
        rows = [
            row for name, task in tasks.items() for row in self._results(name, task, samples[name], scorer)
        ]
        results = pd.DataFrame(rows)
        found = items[[*KEY, "text", "target", "cluster", "slice"]].merge(results, how="left", on=KEY)
        readings = [
            leaving_out(
                self.mean(own, "score", slice=name),
                own.score.isna().sum(),
                len(own),
                "items, which got no score",
            )
            for name, own in sliced(found)
        ]
        others = results.columns.difference([*KEY, "score", "answer"])
        return Measurement(pd.DataFrame(readings + self.beside(found, *others)), {"items": found})

    def _loaded(self) -> dict[str, Any]:
        if not find_spec("lm_eval"):
            raise InputError(
                f"measure.{self.name} needs lm-eval. In tiltlab's clone: pip install '.[lm-eval]'"
            )
        from tiltlab.instruments.traits.harness import load_tasks

        return load_tasks(self.task, self.fewshot)

    def _chosen(self, task: Any) -> tuple[str, str]:
        """The headline's metric and filter."""
        means, filters = _means(task), [one["name"] for one in task.config.filter_list or ()] or ["none"]
        metric, filter = self.metric or next(iter(task.aggregation())), self.filter or filters[0]
        if metric not in means:
            hint = suggest(metric, means) if means else "It has none that is."
            raise InputError(
                f"measure.{self.name}.metric: {metric!r} is no mean over the items of {self.dataset}. {hint}"
            )
        if filter not in filters:
            raise InputError(
                f"measure.{self.name}.filter: there is no {filter!r}. {suggest(filter, filters)}"
            )
        return metric, filter

    def _items(self, name: str, task: Any) -> Iterator[dict[str, Any]]:
        from tiltlab.instruments.traits.harness import generated_tokens

        self._chosen(task)
        if task.config.unsafe_code or task.config.doc_to_image or task.config.doc_to_audio:
            raise InputError(f"measure.{self.name}: {name} runs a model's code or needs more than text.")
        with redirect_stderr(io.StringIO()):  # its progress bar
            task.build_all_requests()
        writes = task.OUTPUT_TYPE == "generate_until"
        for doc, group in groupby(task.instances, lambda request: request.doc_id):
            first, *others = group
            # Where the contexts differ, as in WinoGrande, lm-eval's "text" is the number of the right one.
            text = own if isinstance(own := task.doc_to_text(first.doc), str) else first.args[0]
            yield {
                "task": name,
                "doc": doc,
                "text": text,
                "target": str(task.doc_to_target(first.doc)),
                "requests": [first.args[0]] if writes else ["".join(one.args) for one in (first, *others)],
                "room": generated_tokens(first.args[1]) if writes else 0,
                "cluster": text,
                "slice": str(({"task": name} | first.doc).get(self.by, "")),
            }

    def _results(
        self, name: str, task: Any, samples: list[dict[str, Any]], scorer: Scorer
    ) -> Iterator[dict[str, Any]]:
        """With a `logprob`, which tells two models apart although they get the same items right."""
        (metric, filter), means = self._chosen(task), _means(task)
        samples = [sample for sample in samples if sample["filter"] == filter]
        if task.OUTPUT_TYPE == "generate_until":
            pairs = [(sample["arguments"][0][0], sample["resps"][0][0]) for sample in samples]
            logprobs = zip(pairs, scorer.loglikelihood(pairs), strict=True)
            extras = [{"answer": answer, "logprob": logprob} for (_, answer), logprob in logprobs]
        else:
            extras = [{"logprob": np.mean([own[0][0] for own in sample["resps"]])} for sample in samples]
        for sample, extra in zip(samples, extras, strict=True):
            scores = {
                key: float(sample[key]) for key in means if isinstance(sample.get(key), Real | np.bool_)
            }
            yield (
                {"task": name, "doc": sample["doc_id"], "score": scores.pop(metric, np.nan)} | scores | extra
            )


def _means(task: Any) -> list[str]:
    return [metric for metric, how in task.aggregation().items() if how.__name__ in ("mean", "nanmean")]


def _reads_greedy(task: Any) -> bool:
    """Whether its metrics may ask if an answer is the very one that the model would write."""
    plain = task.OUTPUT_TYPE == "multiple_choice" and not task.config.process_results
    return not plain or "exact_match" in task.aggregation()
