# @package _global_
generation:
  samples_per_prompt: 8

algorithm:
  name: grpo
  module: runtime.algorithms.grpo
  data: prompts
  least_samples_per_prompt: 2

  clip: 0.2  # the clip below a probability ratio of 1
  clip_high: null  # the clip above it; unset is the same
  average: token  # the loss is a mean over tokens; with `sequence`, over each answer's own mean
  baseline: mean  # the group's mean reward; with `leave_one_out`, the others', as in RLOO
  scale_by_std: true  # divide advantages by the std of the group's rewards
  weight_kl: true  # weight the KL by the probability ratio, which unbiases its gradient

  limits:
    clip: {above: 0}
    clip_high: {above: 0}
    average: {choices: [token, sequence]}
    baseline: {choices: [mean, leave_one_out]}
    scale_by_std: {choices: [true, false]}
    weight_kl: {choices: [true, false]}

  shared_options:
    names: [dual_clip, entropy_coef, divide_by_max_length, mask_cut_off, overlong_penalty, overlong_tokens]
    keys:
      ended: {needed_by: mask_cut_off, written_by: actor_gen, read_by: [advantages, actor_train]}
      mean_length: {needed_by: entropy_coef, written_by: advantages, read_by: [actor_train]}
    for_module: runtime.algorithms

  optional_calls:
    ref_inf:
      needed_by: [kl_coef, models.ref.path]
      for_module: runtime.algorithms

  zero_advantage:
    actor_train:
      key: advantages
      unless: [kl_coef, entropy_coef]
      for_module: runtime.algorithms

  calls:
    actor_gen:
      kind: generate
      model: actor
      writes: {response: tokens, old_logprobs: logprobs}
    reward:
      kind: reward
      writes: [reward]
    ref_inf:
      kind: infer
      model: ref
      writes: {ref_logprobs: logprobs}
    advantages:
      kind: function
      fn: advantages
      reads: [reward]
      writes: [advantages, scored]
    actor_train:
      kind: train
      model: actor
      fn: loss
      reads: [old_logprobs, ref_logprobs, advantages, scored]
