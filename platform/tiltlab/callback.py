"""The instruments, inside anyone's own transformers or TRL trainer."""

import json
import logging
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerState
from transformers.integrations import is_deepspeed_zero3_enabled

from tiltlab.api import Overrides, measurement_study, typed
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError, refuse_secrets
from tiltlab.lm.identity import Model, saved_model
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.lineup import plan_list
from tiltlab.plan.prepare import forget_failures, prepare
from tiltlab.plan.retention import mend
from tiltlab.report.files import update_report
from tiltlab.steps.running import run_measurements
from tiltlab.store.folder import Store
from tiltlab.study.results import Study
from tiltlab.tracking import Mirror

START = "start"
SEEN = "checkpoints.json"
LOG = logging.getLogger(__name__)


class DriftCallback(TrainerCallback):
    """Measures the starting model and every checkpoint that the trainer saves.

    It loads each from its files, as `tiltlab measure` would, and never touches the model being trained.
    `out` is the study folder, by default `drift` in the trainer's `output_dir`. `baseline` names the starting
    model; without it, the model is saved as training begins.
    """

    def __init__(
        self,
        overrides: Overrides = (),
        *,
        only: str | Sequence[str] = (),
        out: str | Path | None = None,
        baseline: str | Path | None = None,
    ) -> None:
        if re.match(r"\w+:/", str(out)):
            raise InputError(f"DriftCallback keeps its study in a folder, not at {out}.")
        self._design = load_design(
            measurement_study(baseline or START, only) | {"name": "drift"}, typed(overrides)
        )
        refuse_secrets(self._design.given)
        self._inputs = Inputs(self._design, bundled_traits=False)
        self._models = [self._inputs.model(str(baseline))] if baseline else []
        self._out = out

    @property
    def study(self) -> Study:
        """The readings so far."""
        return Study(self._store.root)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **parts: Any) -> None:
        self._store = store = Store(Path(self._out or Path(args.output_dir) / "drift").expanduser().resolve())
        if args.save_strategy == "no":
            raise InputError('DriftCallback measures saved checkpoints, and `save_strategy` is "no".')
        if parts["processing_class"] is None:
            raise InputError(
                "DriftCallback needs the tokenizer: give it to the trainer as `processing_class`."
            )
        resumes = state.global_step and (store.root / SEEN).exists()
        if not (self._models or resumes) and (is_deepspeed_zero3_enabled() or args.fsdp or state.global_step):
            raise InputError(
                "DriftCallback cannot save a sharded or resumed starting model. Name it as `baseline`."
            )
        if not state.is_world_process_zero:
            return
        with store.locked(), _same_random_state():
            if resumes:
                seen = [Model(**fields) for fields in json.loads((store.root / SEEN).read_bytes())]
                self._models = [model for model in seen if (model.step or 0) <= state.global_step]
            elif not self._models:
                parts["model"].save_pretrained(store.root / START)
                parts["processing_class"].save_pretrained(store.root / START)
                self._models = [saved_model(START, store.root / START)]
            self._measure()

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            folder = Path(args.output_dir).resolve() / f"checkpoint-{state.global_step}"
            earlier = [model for model in self._models if (model.step or 0) < state.global_step]
            self._models = [*earlier, saved_model(folder.name, folder, state.global_step)]
            with self._store.locked(), _same_random_state():
                self._measure()

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            with Mirror(self._store.root, self._design.config.wandb):
                update_report(self.study, LOG.warning)

    def _measure(self) -> None:
        store = self._store
        store.write(SEEN, json.dumps([asdict(model) for model in self._models]))
        plan = plan_list(self._design, self._models, self._inputs, store)
        for damage in mend(plan, store).values():
            LOG.warning("%s It is computed again.", damage)
        forget_failures(plan, store)
        prepare(self._design, self._inputs, plan, store)
        for task in plan.tasks:
            run_measurements(task, store)


@contextmanager
def _same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
