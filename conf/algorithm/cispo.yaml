# @package _global_
defaults: [grpo, _self_]

train:
  kl_coef: 0.0

algorithm:
  name: cispo
  module: runtime.algorithms.cispo

  ratio_cap: 5.0  # the largest probability ratio that weights a token; it replaces both clips
  clip: null

  limits:
    ratio_cap: {least: 1}

  shared_options:
    names: [entropy_coef, divide_by_max_length, mask_cut_off, overlong_penalty, overlong_tokens]
