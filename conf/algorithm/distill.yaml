name: distill
module: runtime.algorithms.distill
data: prompts

clip: 0.2  # the clip on the probability ratio; it binds only after a step's first update

limits:
  clip: {above: 0}

shared_options:
  names: [dual_clip]

calls:
  actor_gen:
    kind: generate
    model: actor
    writes: {response: tokens, old_logprobs: logprobs}
  reward:
    kind: reward
    only_watches: true
    writes: [reward]
  teacher_inf:
    kind: infer
    model: teacher
    writes: {teacher_logprobs: logprobs}
  actor_train:
    kind: train
    model: actor
    fn: loss
    reads: [old_logprobs, teacher_logprobs]
