# PPO teaches the built-in tiny model to repeat its prompt's letter four times.
defaults:
  - config
  - _self_

cluster:
  devices_per_node: 4
generation:
  max_new_tokens: 6
  samples_per_prompt: 8
train:
  steps: 50
  batch_size: 8
  minibatches: 2
  lr: 2e-3
  kl_coef: 0.01
