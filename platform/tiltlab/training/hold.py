"""Keeps metrics near the SFT model's while a reward is maximised, by a Lagrange multiplier on each reading.

It adds to the gradient before each optimiser step, and so serves every method alike.
"""

from math import inf
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerState

from tiltlab.config.budget import Limit
from tiltlab.config.stages import Align
from tiltlab.gauges.gauge import Gauge
from tiltlab.gauges.questions import metric_of
from tiltlab.lm.compat import allow_through
from tiltlab.training.engine import load_policy
from tiltlab.training.job import Job

AIM = 0.25
"""The share of a limit past which it pushes back. The rest is room for noise, and for other items."""
STIFFNESS, LEARNING = 0.06, 0.01
"""The push for each limit's width of excess: at once, and added to the multiplier at each step."""
USUAL = 0.2
"""Both grow once a multiplier nears this, since a larger one tells of a steeper loss."""
AHEAD = 4
"""It pushes against the excess of this many steps on. Adam's momentum would otherwise make it swing."""
FEWEST_QUESTIONS = 8


class Hold(TrainerCallback):
    """Of one instrument's metrics. Make it before the trainer, while a model still loads whole.

    Its tables are (above and below, metrics).
    """

    def __init__(self, job: Job[Align], gauge: Gauge) -> None:
        align = job.settings
        reference = load_policy(job, job.frozen["reference"]).eval()
        chances = gauge.all_chances(reference.cuda() if job.resources.gpus_per_worker else reference)
        self.gauge, self.seed, start = gauge, job.seed, gauge.read(chances)
        self.start = dict(zip(map(id, gauge.rows), start, strict=True))
        # In units of its spread among answers, a metric is as steep as a standardised reward.
        whole = gauge.values.amax((0, 1)) - gauge.values.amin((0, 1))
        variance = torch.einsum("qa,qam->qm", chances, (gauge.values - start[:, None]).square())
        self.spread = gauge.mean(variance).sqrt().maximum(whole / 20).clamp(min=1e-6)
        self.limits = torch.tensor([_sides(align.hold[metric_of(name)]) for name in gauge.metrics]).T
        self.width = self.limits.where(self.limits < inf, 0).amax(0).maximum(self.spread / 20)
        self.multipliers, self.drift = torch.zeros_like(self.limits), torch.zeros(len(gauge.metrics))
        prompts = align.batch_size // (align.answers if align.online else 1)
        self.questions = max(FEWEST_QUESTIONS, prompts // 4) // dist.get_world_size()

    def join(self, trainer: Trainer) -> None:
        self.trainer = trainer
        allow_through(trainer.model)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        """A state is saved just after a line is logged, which has all that a hold remembers."""
        for logs in state.log_history[-1:]:
            kept = torch.tensor([logs[name] for name in self._names]).view(3, -1)
            self.multipliers, self.drift = kept[:2], kept[2]

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        accelerator, workers = self.trainer.accelerator, dist.get_world_size()
        drawn = self.gauge.drawn(state.global_step * workers + dist.get_rank(), self.questions, self.seed)
        start = torch.stack([self.start[id(row)] for row in drawn.rows])
        readings = drawn.read(self.trainer.model_wrapped(through=drawn.chances)) - start
        own = torch.stack([(readings * drawn.weights).sum(0), drawn.weights.sum(0)])
        totals, weights = accelerator.reduce(own.detach().to(accelerator.device), "sum").cpu()
        pushes = self._pushes((totals / weights).where(weights > 0, self.drift))
        loss = own[0] @ (pushes / self.spread / weights.clamp(min=1e-9)) * workers  # DeepSpeed averages them.
        accelerator.deepspeed_engine_wrapped.backward(loss.to(accelerator.device), False, scale_wrt_gas=False)
        kept = torch.cat([self.multipliers.flatten(), self.drift]).tolist()
        self.trainer._metrics["train"].update(
            {name: [one] for name, one in zip(self._names, kept, strict=True)}
        )

    def _pushes(self, drift: torch.Tensor) -> torch.Tensor:
        """Downward, on each metric."""

        def excess(drift: torch.Tensor) -> torch.Tensor:
            steepness = 1 + self.multipliers.amax(0).clamp(max=100 * USUAL) / USUAL
            return steepness * (torch.stack([drift, -drift]) - AIM * self.limits) / self.width

        self.multipliers = (self.multipliers + LEARNING * excess(drift)).clamp(min=0)
        above, below = (self.multipliers + STIFFNESS * excess(drift + AHEAD * (drift - self.drift))).clamp(
            min=0
        )
        self.drift = drift
        return above - below

    @property
    def _names(self) -> list[str]:
        return [f"hold/{name}/{what}" for what in ("above", "below", "drift") for name in self.gauge.metrics]


def _sides(limit: Limit) -> list[float]:
    return [inf if side is None else float(abs(side)) for side in (limit.max, limit.min)]
