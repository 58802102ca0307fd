name: sft
module: runtime.algorithms.sft
data: completions

calls:
  actor_train:
    kind: train
    model: actor
    fn: loss
    reads: [response_mask]
