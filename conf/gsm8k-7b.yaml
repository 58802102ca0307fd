# GRPO on GSM8K, on one node of 8 H100s. It has not been run yet: see docs/recipes.md.
defaults:
  - algorithm: grpo
  - cluster: h100
  - _self_

models:
  actor: {path: Qwen/Qwen2.5-7B-Instruct}
data:
  path: hf:openai/gsm8k:main:train
  system_prompt: 'Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 512
reward: {fn: gsm8k}
generation:
  samples_per_prompt: 8
  max_new_tokens: 1024
train:
  steps: 150  # About 5 passes over the 7,473 rows.
  batch_size: 256
  minibatches: 4
  lr: 1e-6
  kl_coef: 0.001
eval:
  path: hf:openai/gsm8k:main:test
  every_steps: 10
  temperature: 0
checkpoint: {keep_best: reward}
# An assumption for the planner. It does not change the training.
workload: {response_tokens: 300, response_spread: 0.5}
