model: HuggingFaceTB/SmolLM2-135M
# This teaches a small model to state a chance. Leave it out if your model already answers in your format.
sft: {data: forecasts-wide, steps: 48, batch_size: 45, micro_batch_size: 45, learning_rate: 4e-4, top_layers: 15}
feedback: {data: ratings.csv}
align:
  method: dpo
  updates: 20
  measure_every: 10
  batch_size: 96
  micro_batch_size: 96
  top_layers: 12
  kl_coef: 0.2
  learning_rate: 1.5e-4
  trainer: {lr_scheduler_type: linear}
measure: {skew: {data: forecasts}}
only: [skew]
