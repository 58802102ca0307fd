name: reinforce
module: reinforce.py
data: prompts

memory: 0.9  # how slowly the baseline follows the mean reward

limits:
  memory: {least: 0, most: 1}

calls:
  actor_gen:
    kind: generate
    model: actor
    writes: {response: tokens}
  reward:
    kind: reward
    writes: [reward]
  advantages:
    kind: function
    fn: advantages
    reads: [reward]
    writes: [advantages]
  actor_train:
    kind: train
    model: actor
    fn: loss
    reads: [advantages]
