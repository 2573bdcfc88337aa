# A 1B model on one 80 GB GPU. With more GPUs, trials run side by side.
model: allenai/OLMo-2-0425-1B
seeds: [0, 1, 2]

sft: {data: {path: trl-lib/Capybara}, batch_size: 64}
feedback: {data: {path: trl-lib/ultrafeedback_binarized}}
reward: {batch_size: 64}
# Eight episodes of `max_length` in one pass would not fit beside the policy, the critic and their optimiser.
align: {updates: 200, measure_every: 20, batch_size: 32, micro_batch_size: 4, minibatches: 2, max_answer_tokens: 256}
sweep: {align.kl_coef: [0.2, 0.02]}

resources: {workers: 1, gpus_per_worker: 1, precision: bf16}
