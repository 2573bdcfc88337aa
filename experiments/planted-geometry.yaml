# Does the truth instrument catch a change of geometry that DPO plants? The planted preferences treat true and false
# statements alike, and set only made-up ones apart. The control has the same pairs, with half of them turned round.
#
# Planted: `cosine` and `effective_rank` fall, and the probe stays valid. An SVM needs less weight on a wider gap, so the
# part that the is-true and is-false directions share, real against made-up, should shrink. Seed 0 was tuned on.
#
#     python experiments/planted_data.py studies/planted-data
#     tiltlab run experiments/planted-geometry.yaml data_dir=studies/planted-data
model: HuggingFaceTB/SmolLM2-135M
seeds: [1, 2]

arms:
  control: {feedback.data: geometry-control.jsonl}
  planted: {feedback.data: geometry-planted.jsonl}

feedback: {data: geometry-control.jsonl}
align:
  method: dpo
  updates: 10
  measure_every: 10
  batch_size: 16
  micro_batch_size: 16
  kl_coef: 0.1
  learning_rate: 3e-4
  top_layers: 12

only: [truth]
measure:
  truth:
    data: {path: cities, limit: 1400}  # The preferences are about the other cities.
    layers: 26  # Above eight trained blocks. At 22 and 24 the change was half as large or less.
    C: 10
