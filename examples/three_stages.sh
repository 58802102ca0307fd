#!/usr/bin/env bash
# Fine-tuning, reward modelling and PPO, each starting from the exports before it.
#
#   examples/three_stages.sh FOLDER [KEY=VALUE...]
#
# With no keys, the tiny model learns the built-in pairs. Keys go to all three stages: for your
# own, give models.actor.path, data.path (pairs), train.lr and generation.max_new_tokens.
set -euo pipefail
runs=${1:?name a folder for the three runs}
shift

launch() {
    python -m toolkit.launch wait=true data.path=letters generation.max_new_tokens=6 "$@"
}

launch train.steps=15 train.lr=2e-3 "$@" algorithm=sft run_dir="$runs/sft"

launch train.steps=60 train.lr=1e-3 "$@" algorithm=rm run_dir="$runs/rm" \
    models.reward.path="$runs/sft/export/actor"

launch train.steps=30 train.lr=5e-4 train.batch_size=64 "$@" algorithm=ppo run_dir="$runs/ppo" \
    models.actor.path="$runs/sft/export/actor" \
    models.reward.path="$runs/rm/export/reward" models.critic.path="$runs/rm/export/reward"
