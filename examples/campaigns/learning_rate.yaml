# Which learning rate teaches the tiny model its task best? It needs one core, and no network.
run_dir: runs/learning-rate
max_jobs: 2

base:
  algorithm: grpo
  cluster.devices_per_node: 1
  cluster.threads: 1
  generation.max_new_tokens: 6
  train.batch_size: 8
  train.steps: 60
  eval.path: letters  # The demo's task has no other rows. Give your own held-out file here.
  eval.max_rows: 16
  eval.every_steps: 5

grid:
  seed: [0, 1, 2]  # First, so that every rate has run once before any runs again.
  train.lr: [1e-4, 2e-3, 5e-2]
