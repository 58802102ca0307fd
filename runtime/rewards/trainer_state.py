"""What TRL passes to a reward function as `trainer_state`."""

import math
from typing import Any

from conf.schema import Config


def trainer_state(config: Config, rows: int, steps_done: int) -> dict[str, Any]:
    """The fields of transformers' TrainerState, as plain data: the class would import torch."""
    train = config.train
    return {
        "global_step": steps_done,
        "max_steps": train.steps,
        "epoch": steps_done * config.rows_per_step / rows,
        "num_train_epochs": math.ceil(train.steps * config.rows_per_step / rows),
        "train_batch_size": train.batch_size * config.generation.samples_per_prompt,
        "logging_steps": 1,
        "eval_steps": config.eval.every_steps,
        "save_steps": config.checkpoint.every_steps,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        # The rest is not tracked, and keeps transformers' defaults.
        "num_input_tokens_seen": 0,
        "total_flos": 0,
        "log_history": [],
        "stateful_callbacks": {},
        "is_hyper_param_search": False,
        **dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint")),
        **dict.fromkeys(("trial_name", "trial_params")),
    }
