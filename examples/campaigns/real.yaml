# The experiment of ReaL (openpsi-project/ReaLHF, commit ee334cb8): PPO with a 7B critic and a 7B
# reward model, under the searched and the heuristic plan. It needs 8 nodes of 8 GPUs with 80 GB.
run_dir: runs/real-campaign
repeats: 3
max_jobs: 4
max_gpu_hours: 400

base:
  algorithm: ppo
  cluster: a100
  models:
    actor: {random_weights: true}
    critic: {path: real-7b, random_weights: true}
    reward: {path: real-7b, random_weights: true}
  data.path: synthetic
  workload.prompt_tokens: 128
  train.minibatches: 4
  train.steps: 6
  checkpoint.final: false
  search.seconds: 30
  search.learn: false

grid:
  actor:
    7B: {models.actor.path: real-7b, cluster.nodes: 1}
    13B: {models.actor.path: real-13b, cluster.nodes: 2}
    34B: {models.actor.path: real-34b, cluster.nodes: 4}
    70B: {models.actor.path: real-70b, cluster.nodes: 8}
  answers:
    512 × 128: {train.batch_size: 512, workload.response_tokens: 128}
    256 × 384: {train.batch_size: 256, workload.response_tokens: 384}
    128 × 896: {train.batch_size: 128, workload.response_tokens: 896}
  plan: [search, heuristic]
