# GRPO teaches SmolLM2 to define a noun in one short sentence. From the repository's root:
#   python -m toolkit.launch --config-dir examples/short_definitions --config-name definitions
defaults:
  - config
  - override algorithm: grpo
  - _self_

cluster:
  devices_per_node: 2
models:
  actor:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/short_definitions/train.txt
  as_chat: true
reward:
  fn: examples/short_definitions/reward.py:short_sentence
generation:
  max_new_tokens: 20
  samples_per_prompt: 8
train:
  steps: 12
  batch_size: 2
  lr: 2e-5
  kl_coef: 0.02
eval:
  path: examples/short_definitions/held_out.txt
  every_steps: 6
