name: remax
module: runtime.algorithms.remax
data: prompts

clip: 0.2  # the clip on the probability ratio; it binds only after a step's first update

limits:
  clip: {above: 0}

zero_advantage:
  actor_train:
    key: reward
    baseline: greedy_reward
    for_module: runtime.algorithms.remax

calls:
  actor_gen:
    kind: generate
    model: actor
    writes: {response: tokens, old_logprobs: logprobs}
  actor_greedy_gen:
    kind: generate
    model: actor
    greedy: true
    writes: {greedy_response: tokens}
  reward:
    kind: reward
    writes: [reward]
  reward_greedy:
    kind: reward
    response: greedy_response
    writes: [greedy_reward]
  actor_train:
    kind: train
    model: actor
    fn: loss
    reads: [old_logprobs, reward, greedy_reward]
