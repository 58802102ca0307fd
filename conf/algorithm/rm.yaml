name: rm
module: runtime.algorithms.rm
data: pairs

center_coef: 0.0  # pulls the scores' mean towards zero

limits:
  center_coef: {least: 0}

calls:
  reward_train:
    kind: train
    model: reward
    fn: loss
