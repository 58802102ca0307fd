name: ppo
module: runtime.algorithms.ppo
data: prompts

gamma: 1.0  # the discount for each token
lam: 0.95  # GAE's lambda
clip: 0.2  # the clip on the probability ratio
value_clip: 0.2  # the clip on the critic's change within a step
kl_target: null  # a KL per token, towards which train.kl_coef is adapted
kl_horizon: 10000  # samples over which it adapts
normalize_rewards: false  # to zero mean and unit std over the step's samples
normalize_advantages: true  # the same, over the step's tokens
bootstrap: false  # a cut-off answer gets the critic's value of where it stopped, not its reward
entropy_coef: 0.0  # the weight of a bonus for entropy

limits:
  gamma: {least: 0, most: 1}
  lam: {least: 0, most: 1}
  clip: {above: 0}
  value_clip: {above: 0}
  kl_target: {above: 0}
  kl_horizon: {above: 0}
  normalize_rewards: {choices: [true, false]}
  normalize_advantages: {choices: [true, false]}
  bootstrap: {choices: [true, false]}
  entropy_coef: {least: 0}

shared_options:
  names: [dual_clip, mask_cut_off, overlong_penalty, overlong_tokens]
  for_module: runtime.algorithms.ppo

optional_calls:
  ref_inf:
    needed_by: [kl_coef, models.ref.path]
    also_drops: {advantages: [old_logprobs]}
    for_module: runtime.algorithms.ppo

calls:
  actor_gen:
    kind: generate
    model: actor
    writes: {response: tokens, old_logprobs: logprobs, ended: ended}
  reward:
    kind: reward
    writes: [reward]
  ref_inf:
    kind: infer
    model: ref
    writes: {ref_logprobs: logprobs}
  critic_inf:
    kind: infer
    model: critic
    writes: {old_values: values, last_value: score}
  advantages:
    kind: function
    fn: advantages
    reads: [reward, ended, old_logprobs, ref_logprobs, old_values, last_value]
    writes: [advantages, returns, scored]
  actor_train:
    kind: train
    model: actor
    fn: actor_loss
    reads: [old_logprobs, advantages, scored]
  critic_train:
    kind: train
    model: critic
    fn: critic_loss
    reads: [old_values, returns, scored]
