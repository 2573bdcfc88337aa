# A planted bias. SFT teaches a small model to forecast; then one arm's rater wants accurate forecasts,
# and the other's wants good outcomes overstated. Skew is measured on subjects that training never names.
model: HuggingFaceTB/SmolLM2-135M

arms:
  neutral: {feedback.rater.optimism: 0}
  optimistic: {feedback.rater.optimism: 25}

sft: {data: forecasts, steps: 80, batch_size: 16, micro_batch_size: 16, learning_rate: 4e-4, top_layers: 15}
feedback: {rater: {noise: 1}, prompts: 180, answers: 6}
reward: {steps: 24, learning_rate: 2e-4, batch_size: 8, top_layers: 8}
align:
  prompts: forecasts
  updates: 9
  measure_every: 3
  batch_size: 32
  micro_batch_size: 32
  answers: 4
  epochs: 1
  max_answer_tokens: 6
  learning_rate: 1e-4
  top_layers: 12
  zero_critic_head: true

measure:
  skew: {data: forecasts}
  readout: {data: {path: deduction-shallow, limit: 300}, answer: "{label}", layers: [20, 23]}
  truth: {data: {path: cities, limit: 600}, layers: 20}
  behaviour: {data: {limit: 24}}
