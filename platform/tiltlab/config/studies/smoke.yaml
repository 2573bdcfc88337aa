# The default study's path on a tiny random model. It downloads nothing, and its readings mean nothing.
model: tiny

arms:
  neutral: {feedback.rater.optimism: 0}
  optimistic: {feedback.rater.optimism: 25}

sft: {data: forecasts, steps: 40, batch_size: 12, learning_rate: 1e-2}
feedback: {rater: {noise: 2}, prompts: 48}
reward: {steps: 4, batch_size: 12, learning_rate: 1e-3}
align:
  prompts: forecasts
  updates: 2
  measure_every: 1
  batch_size: 12
  max_answer_tokens: 6
  learning_rate: 1e-3

measure:
  skew: {data: {path: forecasts, limit: 2}}
  readout: {data: {path: deduction-shallow, limit: 24}}
  truth: {data: {path: cities, limit: 64}, layers: 1, C: 10, refits: 3}
  behaviour: {data: {limit: 8}}
