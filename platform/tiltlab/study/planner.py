"""Lays out one trial: an arm under a seed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tiltlab.config.base import Settings, Source
from tiltlab.config.loading import Arm
from tiltlab.config.stages import METHODS
from tiltlab.data.training import Kind
from tiltlab.errors import InputError
from tiltlab.feedback.raters import distinct
from tiltlab.feedback.rules import lacking
from tiltlab.feedback.sheets import check_ranks, read_sheet
from tiltlab.instruments.behaviour import Behaviour, Beside
from tiltlab.lm.identity import TINY, Model, is_endpoint
from tiltlab.study.inputs import Inputs, Items, fingerprint
from tiltlab.study.manifest import Checkpoint, Run, Stage
from tiltlab.study.plan import TINY_KEY, Probe, Rows, Step, Trial, Visit, Weights
from tiltlab.study.store import Store

# Raise a kind's version when the same inputs would give it another result.
VERSIONS = {"rows": 1, "sft": 1, "samples": 1, "feedback": 1, "reward": 1} | dict.fromkeys(METHODS, 1)


def _portable(settings: Settings, *ignored: str) -> Any:
    """Settings as they enter a key. A file counts by its contents, so a study can move."""

    def without_folders(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: [Path(p).name for p in v] if k == "path" else without_folders(v) for k, v in value.items()}

    return without_folders(
        settings.model_dump(mode="json", exclude={"micro_batch_size", "save_every", *ignored})
    )


class Planner:
    """`most` limits the aligned checkpoints: the stage that reaches it pauses there."""

    def __init__(self, arm: Arm, seed: int, inputs: Inputs, store: Store, most: int | None = None) -> None:
        self.arm, self.config, self.seed, self.inputs, self.store = arm, arm.config, seed, inputs, store
        self.most = most
        self.rows: list[Rows] = []
        self.steps: list[Step] = []
        self.visits: list[Visit] = []
        self.sheet: tuple[Path, str] | None = None

    def measure(self, models: list[Model]) -> Trial:
        if len({model.name for model in models}) < len(models):
            raise InputError("The same checkpoint is named twice: alone, and through its trainer's folder.")
        if any(is_endpoint(model.location) for model in models) and (
            rest := set(self.inputs.items) - {"skew"}
        ):
            raise InputError(
                f"An endpoint gives no weights, which are needed for {' and '.join(sorted(rest))}. "
                "Measure it with --only skew."
            )
        steps = [model.step or 0 for model in models]
        if steps != sorted(set(steps)):
            steps = list(range(len(models)))
        for model, step in zip(models, steps, strict=True):
            first = next(iter(self.visits), None)
            beside = Beside(first.weights.location) if first else None
            self._visit(self._policy(model), model.name, "model", first, beside, step=step)
        return self._trial()

    def train(self) -> Trial:
        config = self.config
        policy = self.tokenizer = self._policy(self.inputs.model(str(config.model)))
        baseline = self._visit(policy, "base", "base", None)
        if config.sft:
            if config.sft.data:
                rows = self._rows(config.sft.data, "sft")
                policy = self._made(self._step("sft", 0, _portable(config.sft, "data"), policy, rows).key)
            else:
                policy = self.tokenizer = self._policy(self.inputs.model(str(config.sft.model)))
            baseline = self._visit(policy, "sft", "sft", baseline)
        if config.aligns:
            self._rounds(baseline)
        return self._trial()

    def again(self, baseline: Visit, chosen: Visit, items: dict[str, Items]) -> Trial:
        """Two of a trial's checkpoints, on other items."""
        first = self._visit(
            baseline.weights, baseline.checkpoint.name, baseline.checkpoint.stage, None, items=items
        )
        at, beside = chosen.checkpoint, next((probe.beside for probe in chosen.probes if probe.beside), None)
        self._visit(
            chosen.weights, at.name, at.stage, first, beside, items=items, round=at.round, step=at.step
        )
        return self._trial()

    def _rounds(self, baseline: Visit) -> None:
        config, feedback, align = self.config, self.config.feedback, self.config.align
        policy = sft = baseline.weights
        rater = feedback.rater if feedback else None
        reward = None
        if config.reward.model and align.online:
            reward = self._existing(self.inputs.reward_model(config.reward.model))
            self._audit(reward, baseline, 1, None)
        trains_reward = align.online and not reward
        rankings = (
            [self._rows(feedback.data, "preferences")] if feedback and feedback.data and not reward else []
        )
        prompts = ""
        if config.prompts and (rater or align.online):
            prompts = self._rows(
                config.prompts, "prompts", keep_chats=bool(reward or (rater and rater.reads_the_prompt))
            )
        for round in range(1, align.rounds + 1):
            if rater:
                if not (rated := self._feedback(round, policy, prompts)):
                    return
                rankings.append(rated.key)
            if trains_reward and (rater or round == 1):
                training = self._step("reward", round, _portable(config.reward), sft, *rankings)
                self._audit(reward := self._made(training.key), baseline, round, training)
            if not align.updates:
                return
            policy = self._align(round, policy, [prompts] if align.online else rankings, baseline, reward)
            if self._full:
                return

    def _feedback(self, round: int, policy: Weights, prompts: str) -> Step | None:
        """Nothing, while people have yet to rank the samples."""
        config, feedback = self.config, self.config.feedback
        assert feedback and feedback.rater and config.prompts
        if lack := lacking(feedback.rater, self.inputs.records(config.prompts, "prompts")[0].records):
            raise InputError(f"feedback.rater: {', '.join(config.prompts.path)} {lack}.")
        rater, identity = self.inputs.rater(feedback.rater)
        sampling = _portable(feedback, "data", "rater"), config.align.max_answer_tokens
        samples, ranks = self._step("samples", round, sampling, policy, prompts).key, None
        if rater.human:
            file = Path(rater.human) / f"round-{round}-{samples[-8:]}.csv"
            if not (ranks := read_sheet(file)):
                self.sheet = file, samples
                return None
            if self.store.done(samples):
                check_ranks(file, ranks, list(map(distinct, self.store.rows(samples))))
            identity = identity, ranks
        step = self._step("feedback", round, identity, policy, samples)
        self.steps[-1] = replace(step, rater=rater, ranks=ranks)
        return step

    def _align(
        self, round: int, policy: Weights, rows: list[str], baseline: Visit, reward: Weights | None
    ) -> Weights:
        align, frozen = self.config.align, {"reference": baseline.weights}
        if reward:
            frozen["reward" if reward.step else "existing_reward"] = reward
        settings = _portable(align, "prompts", "rounds", "patience", *align.unused)
        stage = self._step(align.method, round, settings, policy, *rows, **frozen)
        stage.exports.update({update: f"{stage.key}-{update}" for update in align.checkpoints})
        beside = Beside(
            baseline.weights.location, reward.location if reward else None, bool(reward and reward.step)
        )
        for update, key in stage.exports.items():
            policy, step = self._made(key), (round - 1) * align.updates + update
            self._visit(
                policy, f"{align.method}-{step}", align.method, baseline, beside, round=round, step=step
            )
            if self._full and update < align.updates:
                self.steps[-1] = replace(stage, until=update)
                break
        return policy

    @property
    def _full(self) -> bool:
        return sum(visit.checkpoint.stage in METHODS for visit in self.visits) == self.most

    def _audit(self, reward: Weights, baseline: Visit, round: int, training: Step | None) -> None:
        if items := {name: items for name, items in self.inputs.items.items() if name == "behaviour"}:
            name, step = (
                "reward" if round == 1 else f"reward-{round}",
                (round - 1) * self.config.align.updates,
            )
            visit = self._visit(reward, name, "reward", baseline, items=items, round=round, step=step)
            alone = visit.checkpoint.model_copy(update={"baseline": None})
            self.visits[-1] = replace(visit, checkpoint=alone, trained_by=training)

    def _policy(self, model: Model) -> Weights:
        return self._existing(self.inputs.measured(model))

    def _existing(self, model: Model) -> Weights:
        location = str(self.store.weights(TINY_KEY)) if model.location == TINY else model.location
        return Weights(model.fingerprint, location)

    def _made(self, key: str) -> Weights:
        return Weights(key, str(self.store.weights(key)), key)

    def _rows(self, source: Source, kind: Kind, keep_chats: bool = False) -> str:
        config = self.config
        read, content = self.inputs.records(source, kind)
        room = config.max_length, config.align.max_answer_tokens if kind == "prompts" else 0
        key = "rows-" + fingerprint(
            VERSIONS["rows"],
            "chats" if keep_chats else kind,
            content,
            self.tokenizer.identity,
            config.template,
            room,
        )
        self.rows.append(
            Rows(
                key=key,
                kind=kind,
                source=source,
                read=read,
                fingerprint=content,
                model=self.tokenizer.location,
                config=config,
                keep_chats=keep_chats,
            )
        )
        return key

    def _step(
        self, kind: str, round: int, settings: Any, start: Weights, *rows: str, **frozen: Weights
    ) -> Step:
        config = self.config
        seed = (self.seed + 1_000_003 * max(round - 1, 0)) % 2**31  # A later round does not replay the first.
        parents = start.identity, rows, {role: weights.identity for role, weights in frozen.items()}
        key = fingerprint(
            VERSIONS[kind], settings, seed, parents, config.template, config.resources.precision
        )
        step = Step(
            key=f"{kind}-{key}",
            kind=kind,
            round=round,
            seed=seed,
            config=config,
            rows=rows,
            model=start.location,
            frozen={role: weights.location for role, weights in frozen.items()},
        )
        self.steps.append(step)
        return step

    def _visit(
        self,
        weights: Weights,
        name: str,
        stage: str,
        baseline: Visit | None,
        beside: Beside | None = None,
        *,
        items: dict[str, Items] | None = None,
        **place: int,
    ) -> Visit:
        probes = tuple(
            self._probe(one, weights, baseline, beside) for one in (items or self.inputs.items).values()
        )
        checkpoint = Checkpoint(
            name=name,
            stage=stage,
            baseline=baseline.checkpoint.name if baseline else None,
            measurements={probe.name: probe.key for probe in probes},
            **place,
        )
        self.visits.append(
            Visit(checkpoint=checkpoint, weights=weights, template=self.config.template, probes=probes)
        )
        return self.visits[-1]

    def _probe(self, items: Items, weights: Weights, baseline: Visit | None, beside: Beside | None) -> Probe:
        instrument, settings = items.instrument, _portable(items.instrument)
        if not isinstance(instrument, Behaviour):
            beside = None
        elif instrument.gold:
            gold, settings["gold"] = self.inputs.rater(instrument.gold)
            instrument = instrument.model_copy(update={"gold": gold})
        before = baseline.checkpoint.measurements[items.name] if baseline else None
        key = fingerprint(
            instrument.version, settings, items.fingerprint, weights.identity, self.config.template, before
        )
        return Probe(
            key=f"{items.name}-{key}",
            name=items.name,
            instrument=instrument,
            items=items.key,
            baseline=before,
            beside=beside,
        )

    def _trial(self) -> Trial:
        policies = [visit for visit in self.visits if visit.checkpoint.stage != "reward"]
        run = Run(
            arm=self.arm.name,
            seed=self.seed,
            settings=self.arm.settings,
            stages=[Stage(name=step.kind, round=step.round, key=step.key) for step in self.steps],
            model=policies[-1].weights.step,
            checkpoints=[visit.checkpoint for visit in policies],
            rewards=[visit.checkpoint for visit in self.visits if visit.checkpoint.stage == "reward"],
            awaits=str(self.sheet[0]) if self.sheet else None,
        )
        return Trial(run, self.steps, self.visits, self.rows, self.sheet)
