# DAPO from Qwen2.5-32B, on 16 nodes of 8 H100s. It has not been run yet: see docs/recipes.md.
defaults:
  - algorithm: dapo
  - cluster: h100
  - _self_

cluster: {nodes: 16}
models:
  actor: {path: Qwen/Qwen2.5-32B}
data:
  # The original data set holds each of its 17,000 prompts about 100 times.
  path: hf:open-r1/DAPO-Math-17k-Processed:all:train
  system_prompt: 'Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 2048
  too_long: drop
reward: {fn: math, workers: 8}
generation:
  samples_per_prompt: 16
  max_new_tokens: 20480
train:
  steps: 300
  batch_size: 512
  oversample: 3
  minibatches: 16
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
eval:
  path: hf:HuggingFaceH4/aime_2024:train
  every_steps: 5
  samples_per_prompt: 32
checkpoint: {keep_best: reward}
# An assumption for the planner. It does not change the training.
workload: {response_tokens: 4000, response_spread: 1.0}
