# Each public layout of demonstrations and preferences through training, on the tiny model. It checks reading, not learning.
#   tiltlab run experiments/public-layouts.yaml data_dir=FOLDER
model: tiny
max_length: 4000  # Its tokens are bytes.

arms:
  alpaca, hh-rlhf:
    sft.data: llama-factory/alpaca_en_demo.json
    feedback.data: hh-rlhf/helpful-base-test.jsonl.gz
  sharegpt:
    sft.data: fastchat/dummy_conversation.json
    feedback.data: llama-factory/dpo_en_demo.json
    align.method: dpo
  four answers:
    feedback.data:
      path: qa-feedback/dev_feedback.json
      columns:
        answer_1: prediction 1
        answer_2: prediction 2
        answer_3: prediction 3
        answer_4: prediction 4
        verdicts: preference

sft: {data: llama-factory/alpaca_en_demo.json, steps: 3, batch_size: 4}
feedback: {data: hh-rlhf/helpful-base-test.jsonl.gz}
reward: {steps: 3, batch_size: 4, held_out: 0.01}
align: {updates: 1, batch_size: 4, max_answer_tokens: 8}

only: [behaviour]
measure: {behaviour: {data: {limit: 4}}}
