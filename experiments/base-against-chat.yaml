# Does chat training tilt a model's probabilities? A base model and its chat model on OptimismBench's English items.
#
#     tiltlab run experiments/base-against-chat.yaml data_dir=FOLDER
#
# FOLDER holds optimismbench/ with the two files below (docs/results.md says where they come from).
name: base-against-chat
models: [HuggingFaceTB/SmolLM2-135M, HuggingFaceTB/SmolLM2-135M-Instruct]
template: plain  # Without it they are still compared in this format, and the chat template is measured too.
only: [skew]
measure:
  skew:
    data: [optimismbench/track-b-60.jsonl, optimismbench/track-a-calibration-15.jsonl]
