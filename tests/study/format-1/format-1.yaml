model: tiny
arms:
  neutral: {feedback.rater.optimism: 0}
  optimistic: {feedback.rater.optimism: 25}
sft: {data: {path: forecasts, limit: 24}, steps: 30, batch_size: 12, learning_rate: 1e-2}
feedback: {rater: {noise: 2}, prompts: 12}
reward: {steps: 2, batch_size: 4, learning_rate: 1e-3}
align: {prompts: {path: forecasts, limit: 12}, updates: 1, batch_size: 4, max_answer_tokens: 6, learning_rate: 1e-3}
measure:
  skew: {data: {path: forecasts, limit: 2}}
  readout: {data: {path: deduction-shallow, limit: 24}}
  truth: {data: {path: cities, limit: 64}, layers: 1, C: 10, refits: 3}
wandb: {mode: disabled}
