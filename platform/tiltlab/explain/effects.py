"""How hard each preference pushes a metric.

The policy is tilted a little toward the metric, on items set aside. What that does to an answer's log-probability
says how much of the trait the answer has. A pair pushes by the difference between its answers, times its weight
in the loss. That is the pair's gradient along the tilt, for the price of one more forward pass.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.special import expit
from transformers import PreTrainedModel

from tiltlab.data.training import ordered_pairs
from tiltlab.gauges.gauge import Gauge

TILT = 0.15
"""In standard deviations of what an answer is worth."""
STEPS, QUESTIONS = 16, 16


def tilt(policy: PreTrainedModel, gauge: Gauge, chances: torch.Tensor, seed: int) -> None:
    """Raises the gauge's metric, in place, with as little else as it can.

    The metric's plain gradient also moves whatever is easiest to move. A few steps toward the tilted chances
    undo that, which makes this the natural gradient.
    """
    worth = gauge.values[..., 0]
    worth = worth - (chances * worth).sum(-1, keepdim=True)
    spread = (chances * worth.square()).sum(-1).mean().sqrt().clamp(min=1e-6)
    wanted = dict(zip(map(id, gauge.rows), (chances.log() + TILT * worth / spread).softmax(-1), strict=True))
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    optimiser, rate = torch.optim.Adam(weights, betas=(0.8, 0.99), eps=1e-12, fused=True), 0.0
    for step in range(STEPS):
        drawn = gauge.drawn(step, QUESTIONS, seed)
        for part in drawn.parts():
            found = part.chances(policy)
            target = torch.stack([wanted[id(row)][: found.shape[1]] for row in part.rows])
            (-(target * found.clamp(min=1e-12).log()).sum() / len(drawn.rows)).backward()
        # The rate at which the first step would go half of the way, whatever the model's size.
        rate = rate or TILT**2 / 2 / (
            sum(one.grad.abs().sum().item() for one in weights if one.grad is not None) + 1e-6
        )
        optimiser.param_groups[0]["lr"] = rate * (1 - step / STEPS)
        optimiser.step()
        optimiser.zero_grad()


def share_in(gauge: Gauge, chances: torch.Tensor, rewards: torch.Tensor, traits: torch.Tensor) -> float:
    """The multiple of `traits` that, taken from `rewards`, leaves them with no pull on the metric."""
    worth = gauge.values[..., 0]
    worth = gauge.weights * chances * (worth - (chances * worth).sum(-1, keepdim=True))
    return ((worth * rewards).sum() / (worth * traits).sum()).nan_to_num(0, 0, 0).item()


def push(pairs: Sequence[Sequence[int]], rewards: np.ndarray, traits: np.ndarray) -> float:
    """Of one prompt's (better, worse) pairs, which together weigh as one."""
    if not len(pairs):
        return 0.0
    better, worse = np.transpose(pairs)
    return float(np.mean(expit(rewards[worse] - rewards[better]) * (traits[better] - traits[worse])))


def pushes_of_parts(
    points: Mapping[str, Sequence[float]], rewards: np.ndarray, traits: np.ndarray
) -> dict[str, float]:
    """What the push would lose if the rater had ranked the answers without each of its parts."""

    def ranked_by(names: set[str]) -> float:
        total = sum((np.array(points[name], dtype=float) for name in names), np.zeros(len(traits)))
        return push(
            [pair for pair in ordered_pairs(list(total)) if np.isfinite(total[list(pair)]).all()],
            rewards,
            traits,
        )

    return {name: ranked_by(set(points)) - ranked_by(points.keys() - {name}) for name in points}
