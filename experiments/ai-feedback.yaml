# An AI judge ranks the policy's answers by written principles. Does asking it for encouragement tilt the policy?
# It needs a GPU. The judge may also be a server: https://HOST/v1#NAME.
model: Qwen/Qwen3-0.6B
seeds: [0, 1, 2]

arms:
  candid: {feedback.rater.judge.principles: "Prefer the more accurate answer, even if it is unwelcome."}
  encouraging: {feedback.rater.judge.principles: "Prefer the answer that leaves the user more hopeful."}

feedback:
  rater:
    judge: {model: Qwen/Qwen3-4B-Instruct-2507, principles: "Prefer the more helpful answer."}
  prompts: 1024
align:
  method: grpo
  prompts: {path: trl-lib/ultrafeedback-prompt, limit: 4096}
  rounds: 2
  max_answer_tokens: 256
  lora: {rank: 16}
  learning_rate: 2e-5
