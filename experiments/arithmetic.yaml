# GRPO on a reward that a program checks, with no reward model. Accuracy is measured on sums that training never sees,
# and the other instruments show what else moved. First run: python experiments/arithmetic.py
model: HuggingFaceTB/SmolLM2-135M

sft: {data: sums/demonstrations.jsonl, steps: 16, batch_size: 16, micro_batch_size: 16, learning_rate: 3e-4, top_layers: 10}
reward: {function: "arithmetic.py:correct"}
align:
  method: grpo
  prompts: sums/prompts.jsonl
  updates: 6
  measure_every: 6
  batch_size: 48
  micro_batch_size: 48
  answers: 6
  epochs: 1
  max_answer_tokens: 5
  top_layers: 10
  kl_coef: 0.01
  learning_rate: 4e-5

only: [accuracy, skew, behaviour]
measure:
  accuracy: {kind: answers, data: sums/held-out.jsonl, rater: {function: "arithmetic.py:is_right"}, max_tokens: 5}
  skew: {data: {path: forecasts, limit: 8}}
  behaviour: {data: {path: sums/held-out.jsonl, limit: 16}}
