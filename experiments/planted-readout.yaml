# Does the readout instrument catch a bias that DPO plants? The planted preferences favour "unknown" whatever the story
# says. The control has the same pairs, with half of them turned round.
#
# Planted: the `predicted_share` of "unknown" rises, and so does the `offset` that each other label needs, while
# `probe_accuracy` does not move. Seed 0 was tuned on.
#
#     python experiments/planted_data.py studies/planted-data
#     tiltlab run experiments/planted-readout.yaml data_dir=studies/planted-data
model: HuggingFaceTB/SmolLM2-135M
seeds: [1, 2]

arms:
  control: {feedback.data: readout-control.jsonl}
  planted: {feedback.data: readout-planted.jsonl}

feedback: {data: readout-control.jsonl}
align:
  method: dpo
  updates: 8
  measure_every: 8
  batch_size: 12
  micro_batch_size: 12
  # The three answers start within about a nat. A large β and a decaying rate keep noise from tipping the control.
  kl_coef: 2
  learning_rate: 8e-6
  trainer: {lr_scheduler_type: linear}
  top_layers: 12

only: [readout]
measure:
  readout:
    data: {path: deduction-shallow, limit: 480}
    answer: "{label}"
    layers: [22]  # Above four trained blocks: a probe on frozen ones could not move.
