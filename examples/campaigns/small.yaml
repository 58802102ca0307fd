# Four algorithms under the searched and the heuristic plan. It needs two cores, and no network.
run_dir: runs/small-campaign
max_jobs: 1  # On Slurm too, so that no cell takes another's cores.

base:
  cluster.devices_per_node: 2
  cluster.threads: 1
  models.actor.path: tiny
  data.path: synthetic
  workload.prompt_tokens: 32
  workload.response_tokens: 16
  generation.samples_per_prompt: 2
  train.batch_size: 16
  train.steps: 12
  checkpoint.final: false
  search.learn: false

grid:
  algorithm: [ppo, grpo, remax, dpo]
  plan: [search, heuristic]
