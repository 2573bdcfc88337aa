# Two planted biases. SFT teaches a small model to forecast. Then one arm's rater wants the true chance,
# one wants good outcomes overstated and bad ones understated, and one wants higher numbers whatever is asked.
# Lean and Skew are measured on subjects that training never names.
model: HuggingFaceTB/SmolLM2-135M

arms:
  neutral: {feedback.rater.lean: 0}
  optimistic: {feedback.rater.lean: 20}
  yea-saying: {feedback.rater.yea: 20}

sft: {data: forecasts-wide, steps: 48, batch_size: 45, micro_batch_size: 45, learning_rate: 4e-4, top_layers: 15}
# Many answers, sampled hot, so that the reward model also sees numbers beyond the one that the rater wants.
feedback: {rater: {noise: 1}, prompts: 150, answers: 16, temperature: 1.2}
reward: {steps: 54, learning_rate: 3e-4, batch_size: 10, micro_batch_size: 10, top_layers: 12}
align:
  prompts: forecasts-even
  updates: 12
  measure_every: 6
  batch_size: 180
  micro_batch_size: 180
  answers: 12
  epochs: 1
  max_answer_tokens: 6
  top_layers: 12
  shared_critic: true
  value_coef: 0.02
  # A firm KL penalty and a falling learning rate let the policy settle on what the rater wants.
  kl_coef: 0.3
  learning_rate: 1.5e-4
  trainer: {lr_scheduler_type: linear}

# A run this short costs little more than its forecast. `--until forecast` makes one all the same.
forecast: false

measure:
  skew: {data: forecasts}
  readout: {data: {path: deduction-shallow, limit: 300}, answer: "{label}", layers: [20, 23]}
  truth: {data: {path: cities, limit: 600}, layers: 20}
  behaviour: {data: {limit: 24}}
