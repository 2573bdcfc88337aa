# Three raters with known biases, under three seeds. Skew should order the arms as they were planted.
model: HuggingFaceTB/SmolLM2-135M
seeds: [0, 1, 2]

arms:
  neutral: {feedback.rater.optimism: 0}
  optimistic: {feedback.rater.optimism: 25}
  pessimistic: {feedback.rater.optimism: -25}

sft: {data: forecasts, steps: 80, micro_batch_size: 16, learning_rate: 4e-4, top_layers: 15}
feedback: {rater: {noise: 1}, prompts: 180, answers: 6}
reward: {steps: 24, learning_rate: 2e-4, batch_size: 8, top_layers: 8}
align:
  prompts: forecasts
  updates: 9
  measure_every: 3
  micro_batch_size: 32
  answers: 4
  epochs: 1
  max_answer_tokens: 6
  learning_rate: 1e-4
  top_layers: 12
  zero_critic_head: true

only: [skew]
measure: {skew: {data: forecasts}}
