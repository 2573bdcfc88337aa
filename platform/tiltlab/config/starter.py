"""The text of a first study, for `tiltlab init`."""

import json
from math import ceil
from typing import Any

from tiltlab.config.stages import Align

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = 4

MEASURING = """\
# Measure this model:            tiltlab run {file}
# Measure a run trained from it: tiltlab measure {file} RUN_FOLDER
models: [{model}]  # the baseline
"""
TRAINING = """\
# Check it, and see what the model will be shown: tiltlab run {file} --dry-run
# Run it, or resume it:                           tiltlab run {file}
model: {model}
seeds: [0]  # a claim about a setting needs several
"""
SFT = """
sft:
  data: {data}
  lora: true  # false trains every weight, and wants a tenth of the learning rate
  learning_rate: 2.0e-4
"""
PREFERENCES = """
feedback:
  data: {data}
align:
  method: dpo  # or ppo, rloo or grpo, which train a reward model first
  lora: true  # false trains every weight, and wants a tenth of the learning rate
  learning_rate: 5.0e-5
  updates: {updates}  # about one pass over the {rows:,} rows
  measure_every: {every}
"""
TRAITS = """
# The built-in instruments need no data. A file of your own defines a trait:
# measure:
#   risk: {kind: choice, data: risk-seeking.jsonl}  # or kind bbq, answers or lm-eval
# only: [risk]  # leaves out the other instruments
# budget: {risk: 0.05}  # the command fails unless the drift is shown to be smaller
"""


def starter(file: str, model: str, sft: Any, preferences: Any, rankings: int) -> str:
    """`sft` and `preferences` are `data` settings, or nothing. The latter has `rankings` rows."""
    text = (TRAINING if sft or preferences else MEASURING).format(file=file, model=_quoted(model))
    if sft:
        text += SFT.format(data=_quoted(sft))
    if preferences:
        updates = ceil(rankings / Align().batch_size)
        text += PREFERENCES.format(
            data=_quoted(preferences), updates=updates, rows=rankings, every=ceil(updates / CHECKPOINTS)
        )
    return text + TRAITS


def _quoted(value: Any) -> str:
    """JSON is YAML in which a name such as `no`, `1e3` or `a: b` stays text."""
    return json.dumps(value, ensure_ascii=False)
