# @package _global_
defaults: [grpo, _self_]

train:
  kl_coef: 0.0
  oversample: 2.0

algorithm:
  name: dapo

  clip_high: 0.28  # the clip above a probability ratio of 1
  overlong_penalty: 1.0  # the reward that an answer loses at generation.max_new_tokens
