"""Suggests the key that is meant by an unknown name: a typo, or one of TRL's or verl's names."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from conf.errors import InputError
from conf.keys import walk
from conf.schema import KEYS, schema_name
from conf.sections import ROLES, Model

# Each key with TRL's and verl's names for it. A name also stands for any that ends in it.
_FOREIGN_NAMES = {
    "run_dir": "output_dir default_local_dir experiment_name run_name",
    "seed": "data_seed",
    "cluster.nodes": "nnodes num_nodes num_machines",
    "cluster.devices_per_node": "n_gpus_per_node nproc_per_node gpus_per_node num_processes",
    "models.actor.path": "model model.path model_name model_name_or_path sft_model_path "
    "model.partial_pretrain",
    "models.actor.lora_rank": "lora_r lora_rank lora.rank use_peft peft_config",
    "models.actor.lora_alpha": "lora_alpha lora.alpha",
    "models.actor.lora_targets": "target_modules lora_target_modules exclude_modules",
    "models.actor.lora_path": "lora_adapter_path adapter_path",
    "models.critic.lora_rank": "critic.model.lora_rank",
    "models.critic.lora_alpha": "critic.model.lora_alpha",
    "models.critic.lora_targets": "critic.model.target_modules",
    "models.ref.path": "ref_model ref.model.path",
    "models.critic.path": "value_model critic.model.path",
    "models.critic.lr": "critic.optim.lr",
    "models.reward.path": "reward_model reward_model_path reward_model_name_or_path "
    "reward_model.model.path reward_model.model_path",
    "data.path": "dataset dataset_name train_dataset train_files",
    "data.prompt_key": "dataset_text_field",
    "data.max_prompt_tokens": "max_prompt_length prompt_length",
    "data.too_long": "truncation truncation_mode filter_overlong_prompts",
    "data.shuffle": "shuffle_dataset",
    "data.chat_template": "chat_template_path custom_chat_template",
    "data.chat_template_kwargs": "apply_chat_template_kwargs enable_thinking",
    "reward.fn": "reward_funcs custom_reward_function.path custom_reward_function.name",
    "reward.weights": "reward_weights",
    "reward.kwargs": "reward_kwargs",
    "data.weights": "probabilities interleave_probs",
    "generation.max_new_tokens": "max_completion_length max_response_length response_length "
    "max_tokens",
    "generation.samples_per_prompt": "num_generations rollout.n rloo_k num_return_sequences",
    "generation.temperature": "temperature",
    "generation.top_p": "top_p",
    "generation.top_k": "top_k",
    "generation.stop": "stop stop_strings stop_sequences",
    "generation.tools": "tools tool_config_path function_tool_path multi_turn.enable",
    "generation.environment": "environment_factory interaction_config_path",
    "generation.max_turns": "max_tool_calling_iterations max_assistant_turns max_user_turns",
    "generation.tool_max_bytes": "max_tool_response_length",
    "generation.slices": "partial_rollout",
    "train.steps": "max_steps total_training_steps",
    "train.batch_size": "train_batch_size",
    "train.oversample": "gen_batch_size filter_groups filter_groups.enable max_num_gen_batches",
    "train.minibatches": "num_mini_batches steps_per_generation",
    "train.epochs": "num_iterations num_ppo_epochs ppo_epochs",
    "train.lr": "learning_rate lr",
    "train.warmup_steps": "lr_warmup_steps",
    "train.schedule": "lr_scheduler_type lr_scheduler warmup_style",
    "train.final_lr_share": "min_lr_ratio",
    "train.beta1": "adam_beta1 betas",
    "train.beta2": "adam_beta2",
    "train.eps": "adam_epsilon",
    "train.max_grad_norm": "grad_clip clip_grad",
    "train.kl_coef": "kl_coef kl_loss_coef init_kl_coef use_kl_loss use_kl_in_reward",
    "train.ref_ema": "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
    "eval.path": "val_files eval_dataset",
    "eval.every_steps": "eval_steps test_freq eval_strategy",
    "eval.temperature": "val_kwargs.temperature",
    "eval.top_p": "val_kwargs.top_p",
    "eval.top_k": "val_kwargs.top_k",
    "eval.samples_per_prompt": "val_kwargs.n num_generations_eval",
    "eval.max_rows": "val_max_samples",
    "checkpoint.every_steps": "save_steps save_freq save_strategy",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep max_ckpt_to_keep",
    "checkpoint.keep_best": "metric_for_best_model load_best_model_at_end",
    "log.wandb": "report_to logger project_name wandb wandb_project",
    "runtime.dtype": "bf16 fp16 dtype torch_dtype",
    "runtime.compile": "torch_compile use_torch_compile",
    "runtime.cuda_graphs": "enforce_eager",
    "runtime.kernels": "attn_implementation use_liger_kernel use_liger use_fused_kernels",
    "algorithm.correction": "vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "rollout_correction rollout_is rollout_rs bypass_mode",
    "algorithm.correction_cap": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
    "rollout_is_threshold rollout_rs_threshold tis_imp_ratio_cap",
    "algorithm.correction_floor": "vllm_importance_sampling_clip_min rollout_rs_threshold_lower",
    "algorithm.clip": "epsilon cliprange clip_ratio clip_ratio_low",
    "algorithm.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.dual_clip": "clip_ratio_c delta",
    "algorithm.mask_cut_off": "mask_truncated_completions",
    "algorithm.overlong_penalty": "overlong_buffer.enable overlong_buffer.penalty_factor",
    "algorithm.overlong_tokens": "overlong_buffer.len",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.gamma": "gamma",
    "algorithm.lam": "lam",
    "algorithm.kl_target": "target_kl",
    "algorithm.kl_horizon": "kl_ctrl.horizon",
    "algorithm.entropy_coef": "entropy_coeff entropy_coef",
    "algorithm.normalize_rewards": "whiten_rewards",
    "algorithm.average": "loss_agg_mode loss_type",
    "algorithm.scale_by_std": "scale_rewards norm_adv_by_std_in_grpo",
    "algorithm.label_smoothing": "label_smoothing",
    "algorithm.center_coef": "center_rewards_coefficient",
}
# Names that no key matches one to one.
_ADVICE = {
    "Choose the algorithm, as in algorithm=grpo.": "adv_estimator",
    "Choose the algorithm, as in algorithm=gspo.": "importance_sampling_level loss_mode",
    "Set train.steps=0 to only evaluate.": "val_only",
    "Set train.passes, the passes over the data, or else train.steps.": (
        "total_epochs num_train_epochs num_epochs total_episodes"
    ),
    "Set train.batch_size, the rows of a whole step. The plan divides them.": (
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size"
    ),
    "Set train.minibatches, the number of updates that a step is split into.": (
        "ppo_mini_batch_size mini_batch_size"
    ),
    "Set generation.lag and generation.slices: tokens are up to lag + slices - 1 steps stale.": (
        "staleness max_staleness staleness_threshold max_off_policy_threshold rollout.mode"
    ),
    "Set train.warmup_steps, in steps.": "warmup_ratio lr_warmup_steps_ratio warmup_steps_ratio",
    "Set train.kl_coef for the KL penalty, or algorithm.beta with algorithm=dpo.": "beta",
    "Set data.max_prompt_tokens and data.max_response_tokens.": "max_length max_seq_length",
    "--resume RUN_DIR goes on with a run, and from_checkpoint starts a new one from it.": (
        "resume_from_checkpoint resume_mode resume_from_path"
    ),
    "LoRA is plain: no dropout, DoRA or quantized base. Only a score head trains beside it.": (
        "lora_dropout use_dora load_in_4bit load_in_8bit modules_to_save lora_modules_to_save"
    ),
    "For rsLoRA, multiply models.actor.lora_alpha by the square root of the rank.": "use_rslora",
    "Only answers are learned in any case.": "assistant_only_loss completion_only_loss",
    "Sequences are always packed, with no padding.": "use_remove_padding",
    "A run with eval.path always evaluates before training.": "val_before_train eval_on_start",
    "There is no critic warm-up: the actor trains from the first step.": "critic_warmup",
    "The KL estimator is fixed: k3 (low_var_kl) in GRPO's loss, the log-ratio in PPO's reward.": (
        "kl_loss_type kl_penalty"
    ),
    "Each step is logged, to metrics.jsonl and TensorBoard.": "logging_steps",
    "The plan decides layouts, micro-batches and memory; plan=FILE sets them by hand.": (
        "gradient_checkpointing enable_gradient_checkpointing deepspeed fsdp use_vllm vllm_mode "
        "rollout.name gpu_memory_utilization vllm_gpu_memory_utilization param_offload "
        "optimizer_offload tensor_model_parallel_size pipeline_model_parallel_size "
        "vllm_tensor_parallel_size ppo_micro_batch_size ppo_micro_batch_size_per_gpu "
        "log_prob_micro_batch_size_per_gpu micro_batch_size_per_gpu use_dynamic_bsz "
        "ppo_max_token_len_per_gpu per_device_eval_batch_size sequence_parallel host_optimizer "
        "dp tp pp ep expert_parallel_size expert_model_parallel_size"
    ),
}
HINTS = {
    **{
        name: f"Did you mean {key}?"
        for key, names in _FOREIGN_NAMES.items()
        for name in names.split()
    },
    **{name: advice for advice, names in _ADVICE.items() for name in names.split()},
}
# Below this, a similar name is more often another setting than a typo.
_SIMILAR = 0.8


def unknown_key(name: str, others: Iterable[str] = ()) -> InputError:
    """The error for an unknown key. `others` are further names that may be suggested."""
    return InputError(f"{name} is not a config key.{hint(name, others) or ' --help lists them.'}")


def hint(name: str, others: Iterable[str] = ()) -> str:
    """A sentence on what to write instead, or nothing."""
    if theirs := foreign_hint(name):
        return theirs
    known = [key for key in (*KEYS, *others) if ".NAME." not in key]
    # A role of the user's own has the same keys as any other.
    role = schema_name(name) not in KEYS and re.match(r"models\.(\w+)\.", name)
    if role and not get_close_matches(role[1], ROLES, cutoff=_SIMILAR):
        known += [key for key, _ in walk(Model, role[0])]
    last = name.rpartition(".")[2]
    same_ending = [key for key in known if key.rpartition(".")[2] == last]
    sections = {key.partition(".")[0] for key in known}
    close = (
        get_close_matches(name, same_ending, n=1, cutoff=0.0 if len(same_ending) == 1 else 0.5)
        or get_close_matches(name, [*known, *sections], n=1, cutoff=_SIMILAR)
        or [key for key in known if key.startswith(name)]
    )
    return f" Did you mean {close[0]}?" if close else ""


def foreign_hint(name: str) -> str:
    """The hint for a name of TRL's or verl's, or nothing."""
    if argument := re.fullmatch(r"(.*custom_reward_function\.)?reward_kwargs\.(.+)", name):
        return f" Did you mean reward.kwargs.{argument[2]}?"
    parts = name.replace("-", "_").split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    found = next((HINTS[each] for each in endings if each in HINTS), "")
    # A typo in one of our own keys, such as models.critc.lr, is not a foreign name.
    ours = ("lr", "temperature", "path", "lora_rank", "lora_alpha")
    typo = parts[-1] in ours and get_close_matches(name, KEYS, cutoff=0.9)
    return f" {found}" if found and not typo else ""
