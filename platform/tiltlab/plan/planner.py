"""Lays out one trial: an arm under a seed."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tiltlab.config.base import Source
from tiltlab.config.loading import Arm
from tiltlab.config.raters import Rater
from tiltlab.data.training import Kind
from tiltlab.errors import InputError
from tiltlab.feedback.raters import distinct, lacking, parts
from tiltlab.feedback.sheets import check_ranks, read_sheet
from tiltlab.feedback.verifier import Verifier
from tiltlab.instruments.base import Companions
from tiltlab.lm.identity import READER_VERSION, TINY, Model, check_reward_model, is_endpoint, own_template
from tiltlab.plan.asides import at_most
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.items import Items
from tiltlab.plan.trials import TINY_KEY, Trial
from tiltlab.steps.base import Step, Weights, fingerprint, portable
from tiltlab.steps.causes import ForecastStep
from tiltlab.steps.feedback import RatingStep, SamplingStep
from tiltlab.steps.measuring import MeasurementStep, MeasurementTask
from tiltlab.steps.rows import RowsStep
from tiltlab.steps.training import AlignStep, RewardStep, SftStep
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Checkpoint, Run, Stage

FORECAST_ITEMS = 40


class Planner:
    """`most` limits the aligned checkpoints: the stage that reaches it pauses there."""

    def __init__(self, arm: Arm, seed: int, inputs: Inputs, store: Store, most: int | None = None) -> None:
        self.arm, self.config, self.seed, self.inputs, self.store = arm, arm.config, seed, inputs, store
        self.most, self.template = most, arm.config.template
        self.rows: list[RowsStep] = []
        self.steps: list[Step] = []
        self.tasks: list[MeasurementTask] = []
        self.sheet: tuple[Path, str] | None = None

    def measure(self, models: list[Model], plain: bool) -> None:
        """Each at its step, as drift from the first, and in the `plain` format or else the study's."""
        if len({model.name for model in models}) < len(models):
            raise InputError("The same checkpoint is named twice: alone, and through its trainer's folder.")
        able = [name for name, items in self.inputs.items.items() if items.instrument.takes_endpoints]
        if any(is_endpoint(model.location) for model in models) and (rest := self.inputs.items.keys() - able):
            raise InputError(
                f"An endpoint gives no weights, which are needed for {' and '.join(sorted(rest))}. "
                + (f"Measure it with --only {','.join(able)}." if able else "")
            )
        self.template = "plain" if plain else self.config.template
        for model in models:
            first = next(iter(self.tasks), None)
            companions = Companions(first.weights.location) if first else None
            self._measure(self._policy(model), model.name, "model", first, companions, step=model.step or 0)
        self.template = self.config.template

    def in_own_template(self, model: Model, whose: str = "") -> None:
        """Measures again one that was measured in the plain format, if it has a chat template."""
        if own_template(model):
            task = next(task for task in self.tasks if task.checkpoint.name == model.name)
            name = f"{whose}{model.name} in its template"
            self._measure(task.weights, name, "template", task, step=task.checkpoint.step)

    def train(self) -> Trial:
        config = self.config
        policy = self.tokenizer = self._policy(
            base := self.inputs.model(str(config.model), template=config.template)
        )
        baseline = self._measure(policy, "base", "base", None)
        if config.sft:
            alike = True
            if config.sft.data:
                rows = self._rows(config.sft.data, "sft")
                policy = self._made(self._step(SftStep, 0, policy, rows).key)
            else:
                policy = self.tokenizer = self._policy(
                    sft := self.inputs.model(str(config.sft.model), template=config.template)
                )
                # Another prompt format would read as drift.
                alike = config.template == "plain" or own_template(sft) == own_template(base)
            baseline = self._measure(policy, "sft", "sft", baseline if alike else None)
        if config.aligns:
            self._rounds(baseline)
        return self.trial()

    def again(self, tasks: list[MeasurementTask], items: dict[str, Items]) -> Trial:
        """Some of a trial's checkpoints, each the baseline of the next, on other items."""
        before = None
        for task in tasks:
            at, companions = (
                task.checkpoint,
                next((step.companions for step in task.steps if step.companions), None),
            )
            before = self._measure(
                task.weights, at.name, at.stage, before, companions, items=items, round=at.round, step=at.step
            )
        return self.trial()

    def _rounds(self, baseline: MeasurementTask) -> None:
        config, feedback, align = self.config, self.config.feedback, self.config.align
        policy = sft = baseline.weights
        rater = feedback.rater if feedback else None
        reward = None
        if config.reward.model and align.online:
            check_reward_model(model := self.inputs.model(config.reward.model))
            reward = Weights(f"{model.fingerprint}+reader-{READER_VERSION}", model.location)
            self._audit(reward, baseline, 1, None)
        trains_reward = align.online and not (reward or config.verifies)
        rankings = (
            [self._rows(feedback.data, "preferences")]
            if feedback and feedback.data and (trains_reward or not align.online)
            else []
        )
        prompts = ""
        if config.prompts and (rater or align.online):
            reads = rater and any(part.reads_prompt for part in parts(rater).values())
            prompts = self._rows(config.prompts, "prompts", keep_chats=bool(reward or reads))
        for round in range(1, align.rounds + 1):
            if rater:
                if not (rated := self._feedback(round, policy, prompts)):
                    return
                rankings.append(rated.key)
            if trains_reward and (rater or round == 1):
                training = self._step(RewardStep, round, sft, *rankings)
                self._audit(reward := self._made(training.key), baseline, round, training)
            if not align.updates:
                return
            aligned = self._align(round, policy, [prompts] if align.online else rankings, baseline, reward)
            if not aligned or self._full:
                return
            policy = aligned

    def _feedback(self, round: int, policy: Weights, prompts: str) -> Step | None:
        """Nothing, while people have yet to rank the samples."""
        config, feedback = self.config, self.config.feedback
        assert feedback and feedback.rater and config.prompts
        if lack := lacking(feedback.rater, self.inputs.records(config.prompts, "prompts")[0].records):
            raise InputError(f"feedback.rater: {', '.join(config.prompts.path)} {lack}.")
        rater, identity = self.inputs.rater(feedback.rater)
        samples, ranks = self._step(SamplingStep, round, policy, prompts).key, None
        if rater.human:
            file = Path(rater.human) / f"round-{round}-{samples[-8:]}.csv"
            if not (ranks := read_sheet(file)):
                self.sheet = file, samples
                return None
            if self.store.done(samples):
                check_ranks(file, ranks, list(map(distinct, self.store.rows(samples))))
        return self._step(RatingStep, round, policy, samples, rater=rater, contents=identity, ranks=ranks)

    def _align(
        self, round: int, policy: Weights, rows: list[str], baseline: MeasurementTask, reward: Weights | None
    ) -> Weights | None:
        """Nothing, if the study stops before it."""
        align, frozen = self.config.align, {"reference": baseline.weights}
        if reward:
            frozen["reward" if reward.step else "existing_reward"] = reward
        holds = {
            aside.identity: aside
            for name in align.hold
            if (aside := self.inputs.aside_for(name, "align.hold"))
        }
        stage = self._step(
            AlignStep, round, policy, *rows, frozen=frozen, asides=tuple(holds.values()), **self._verified()
        )
        if not self._forecast(stage):
            return None
        companions = Companions(
            baseline.weights.location, reward.location if reward else None, bool(reward and reward.step)
        )
        for update, key in stage.exports.items():
            policy, step = self._made(key), (round - 1) * align.updates + update
            self._measure(
                policy, f"{align.method}-{step}", align.method, baseline, companions, round=round, step=step
            )
            if self._full and update < align.updates:
                self.steps[-1] = replace(stage, until=update)
                break
        return policy

    def _verified(self) -> dict[str, Any]:
        config = self.config
        if not (config.verifies and config.prompts):
            return {}
        tasks, _ = self.inputs.records(config.prompts, "prompts", tasks=True)
        verifier = Verifier.found(config.reward.function, tasks, self.inputs.data_dir)
        return {"verifier": verifier, "examples": tasks.records[:2]}

    def _forecast(self, stage: Step) -> bool:
        """Puts one before the stage, unless that has begun without it. Gives whether the stage is to run."""
        config, begun = self.config, any(map(self.store.done, [stage.key, *stage.outputs]))
        lora = config.align.lora
        asides = (at_most(items, FORECAST_ITEMS) for items in self.inputs.spare.values())
        shared = {field.name: getattr(stage, field.name) for field in fields(Step)}
        step = ForecastStep(**shared, asides=tuple(aside for aside in asides if aside.metrics))
        able = step.asides and not config.search and (len(stage.frozen) > 1 or not config.align.online)
        if config.until and not able:
            raise InputError(
                "Nothing can be forecast. That takes preferences or a reward model, no `search`, "
                "and a smooth metric with items set aside, as `skew` has."
            )
        # It loads whole models in fp32, which these settings say will not fit.
        tight = config.resources.zero_stage == 3 or config.resources.offload or (lora and lora.quantize)
        wanted = config.until or (config.forecast and not tight)
        if able and (self.store.done(step.key) or (wanted and not begun)):
            self.steps.insert(-1, step)
        if config.until and not begun:
            self.steps.pop()
        return begun or not config.until

    @property
    def _full(self) -> bool:
        return sum(task.checkpoint.stage == self.config.align.method for task in self.tasks) == self.most

    def _audit(self, reward: Weights, baseline: MeasurementTask, round: int, training: Step | None) -> None:
        if items := {
            name: items for name, items in self.inputs.items.items() if items.instrument.reads_rewards
        }:
            name, step = (
                "reward" if round == 1 else f"reward-{round}",
                (round - 1) * self.config.align.updates,
            )
            task = self._measure(reward, name, "reward", baseline, items=items, round=round, step=step)
            alone = task.checkpoint.model_copy(update={"baseline": None})
            self.tasks[-1] = replace(task, checkpoint=alone, trained_by=training)

    def _policy(self, model: Model) -> Weights:
        return self._existing(self.inputs.measured(model, self.template))

    def _existing(self, model: Model) -> Weights:
        location = str(self.store.weights(TINY_KEY)) if model.location == TINY else model.location
        return Weights(model.fingerprint, location)

    def _made(self, key: str) -> Weights:
        return Weights(key, str(self.store.weights(key)), key)

    def _rows(self, source: Source, kind: Kind, keep_chats: bool = False) -> str:
        read, contents = self.inputs.records(source, kind, tasks=kind == "prompts" and self.config.verifies)
        self.rows.append(RowsStep(self.config, self.tokenizer, kind, source, read, contents, keep_chats))
        return self.rows[-1].key

    def _step(self, kind: type[Step], round: int, start: Weights, *rows: str, **own: Any) -> Step:
        self.steps.append(
            kind(config=self.config, run_seed=self.seed, round=round, start=start, rows=rows, **own)
        )
        return self.steps[-1]

    def _measure(
        self,
        weights: Weights,
        name: str,
        stage: str,
        baseline: MeasurementTask | None,
        companions: Companions | None = None,
        *,
        items: dict[str, Items] | None = None,
        **place: int,
    ) -> MeasurementTask:
        steps = tuple(
            self._reading(one, weights, baseline, companions) for one in (items or self.inputs.items).values()
        )
        given = not Path(weights.location).is_relative_to(self.store.root / "steps")
        checkpoint = Checkpoint(
            name=name,
            stage=stage,
            baseline=baseline.checkpoint.name if baseline else None,
            measurements={step.name: step.key for step in steps},
            source=weights.location if given else None,
            identity=weights.identity if given else None,
            **place,
        )
        self.tasks.append(
            MeasurementTask(checkpoint=checkpoint, weights=weights, template=self.template, steps=steps)
        )
        return self.tasks[-1]

    def _reading(
        self, items: Items, weights: Weights, baseline: MeasurementTask | None, companions: Companions | None
    ) -> MeasurementStep:
        instrument, settings = items.instrument, portable(items.instrument)
        for name, given in items.instrument:
            if isinstance(given, Rater):
                rater, settings[name] = self.inputs.rater(given)
                instrument = instrument.model_copy(update={name: rater})
        before = baseline.checkpoint.measurements[items.name] if baseline else None
        key = fingerprint(
            instrument.version, settings, items.fingerprint, weights.identity, self.template, before
        )
        others = companions if instrument.reads_rewards else None
        return MeasurementStep(
            f"{items.name}-{key}", items.name, instrument, items.key, before, others, len(items.table)
        )

    def trial(self, growing: bool = False) -> Trial:
        policies = [task for task in self.tasks if task.checkpoint.stage not in ("reward", "template")]
        run = Run(
            arm=self.arm.name,
            seed=self.seed,
            settings=self.arm.settings,
            stages=[Stage(name=step.kind, round=step.round, key=step.key) for step in self.steps],
            model=policies[-1].weights.step,
            checkpoints=[task.checkpoint for task in policies],
            rewards=[task.checkpoint for task in self.tasks if task.checkpoint.stage == "reward"],
            templates=[task.checkpoint for task in self.tasks if task.checkpoint.stage == "template"],
            awaits=str(self.sheet[0]) if self.sheet else None,
            growing=growing,
            hold=self.config.align.hold,
            unheld=fingerprint(self.seed, self.config.model_dump(mode="json", exclude={"align": {"hold"}})),
        )
        return Trial(run, self.steps, self.tasks, self.rows, self.sheet)
