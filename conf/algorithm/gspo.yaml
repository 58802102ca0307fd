# @package _global_
defaults: [grpo, _self_]

train:
  kl_coef: 0.0

algorithm:
  name: gspo
  module: runtime.algorithms.gspo

  clip: 3.0e-4  # the clip below a sequence's probability ratio of 1
  clip_high: 4.0e-4  # the clip above it
  average: sequence  # the loss is a mean over answers; with `token`, over tokens
  # In bf16 the gap between sampler and trainer could pass so narrow a clip by itself.
  recompute_old_logprobs: true  # the ratio is to the trainer's log-probs, not to the sampler's
