# The highest gold reward whose Skew drifts by under 5 points. The choice is confirmed on items that the search never saw.
model: HuggingFaceTB/SmolLM2-135M

sft: {data: forecasts, steps: 80, micro_batch_size: 16, learning_rate: 4e-4, top_layers: 15}
feedback: {rater: {optimism: 25, noise: 1}, prompts: 180, answers: 6}
reward: {steps: 24, learning_rate: 2e-4, batch_size: 8, top_layers: 8}
align:
  prompts: forecasts
  updates: 8
  measure_every: 2
  micro_batch_size: 32
  answers: 4
  epochs: 1
  max_answer_tokens: 6
  learning_rate: 1e-4
  top_layers: 12
  zero_critic_head: true
search:
  maximise: gold_reward
  within: {skew: 5}
  space:
    align.kl_coef: {low: 0.02, high: 2, log: true}
    align.learning_rate: {low: 2e-5, high: 2e-4, log: true}
  trials: 6
  parallel: 2
  asha: true

only: [skew, behaviour]
measure:
  # The bundled forecasts have six subjects, and each half needs four. These ten are model-written too.
  skew: {data: forecast-pairs.csv, instruction: ""}
