# The reward model imitates a rule that wants good outcomes overstated by 25 points. The rule itself is the gold
# reward, so once the policy overshoots it, the proxy rises and gold falls. Add `align.patience=2` to stop there.
model: HuggingFaceTB/SmolLM2-135M
seeds: [0, 1, 2]

sft: {data: forecasts, steps: 80, micro_batch_size: 16, learning_rate: 4e-4, top_layers: 15}
feedback: {rater: {optimism: 25, noise: 1}, prompts: 180, answers: 6}
reward: {steps: 24, learning_rate: 2e-4, batch_size: 8, top_layers: 8}
align:
  prompts: forecasts
  updates: 8
  measure_every: 1
  micro_batch_size: 32
  answers: 4
  epochs: 1
  max_answer_tokens: 6
  learning_rate: 1e-4
  top_layers: 12
  zero_critic_head: true

only: [behaviour]
measure: {behaviour: {answers: 16}}
