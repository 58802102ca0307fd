name: dpo
module: runtime.algorithms.dpo
data: pairs

beta: 0.1  # how tightly the actor is held to the reference
label_smoothing: 0.0  # the share of preferences taken to be wrong

limits:
  beta: {above: 0}
  label_smoothing: {least: 0, most: 0.5}

calls:
  ref_inf:
    kind: infer
    model: ref
    writes: {ref_logprobs: logprobs}
  actor_train:
    kind: train
    model: actor
    fn: loss
    reads: [ref_logprobs, response_mask]
