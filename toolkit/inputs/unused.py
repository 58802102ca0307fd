"""Finds the keys, and a plan file's settings, that were set and that this run would not use."""

from collections.abc import Iterator

from conf.algorithm_keys import COMMON, CommonOptions
from conf.keys import Tag
from conf.schema import KEYS, Config, tags_of
from conf.sections import LORA_KEYS
from conf.shared_options import SharedOptions
from runtime.data.builtin import SYNTHETIC
from runtime.rewards.specs import read_specs
from search.estimate.tool_use import TOOL_FIGURES
from search.plan.graph import RESPONSES_PER_ROW, Graph, Kind
from search.plan.plan import NAMED_PLANS, Plan
from toolkit.inputs.inherited import lost_settings
from toolkit.inputs.models import TINY

# Why keys are idle, and their names. A name that ends in a dot is a section.
Rule = tuple[str, list[str]]

_WITHOUT_KL = {f"runtime.algorithms.{name}" for name in ("distill", "dpo", "remax", "rm", "sft")}
# A launch fills it in, so a value does not show that the user set it.
_FILLED_IN = "reward.on_none"


def unused_keys(config: Config, graph: Graph) -> list[str]:
    """A sentence for each reason. A key at its default counts as not set."""
    left = [name for name in config.non_default() if name != _FILLED_IN]
    left += [f"algorithm.{name}" for name in _set_options(config)]
    if not config.train.steps:  # It may be a training command, with one key changed.
        left = [name for name in left if name.startswith("eval.")]
    sentences = []
    for rules in (
        *(_of_models, _of_generation, _of_correction, _of_rewards),
        *(_of_data, _of_training, _of_the_job),
    ):
        for reason, names in rules(config, graph):
            sections = tuple(name for name in names if name.endswith("."))
            if idle := [name for name in left if name in names or name.startswith(sections)]:
                left = [name for name in left if name not in idle]
                sentences.append(_sentence(idle, reason))
    return sentences + lost_settings(config, graph)


def unused_in_plan(plan: Plan, graph: Graph) -> Iterator[str]:
    for name, placement in plan.calls.items():
        call = graph.calls[name]
        if placement.recompute and call.kind is not Kind.TRAIN:
            yield _sentence([f"the plan's recompute for {name}"], "only training recomputes")
        if placement.cache_tokens and call.kind is not Kind.GENERATE:
            yield _sentence([f"the plan's cache_tokens for {name}"], "only generation has a cache")
        if placement.sequence_parallel and (call.kind is Kind.GENERATE or placement.layout.tp == 1):
            generates = call.kind is Kind.GENERATE
            reason = "generation does not use it" if generates else "it needs tp above 1"
            yield _sentence([f"the plan's sequence_parallel for {name}"], reason)
        if placement.host_optimizer and call.kind is not Kind.TRAIN:
            reason = "only a train call has an optimizer"
            yield _sentence([f"the plan's host_optimizer for {name}"], reason)
        elif placement.host_optimizer and placement.offload:
            reason = "host_optimizer keeps the state on the host all the time"
            yield _sentence([f"the plan's offload for {name}"], reason)
        home = graph.home_call(call.model or "")
        own_base = call.model in graph.adapted and placement.layout != plan.calls[home].layout
        if placement.offload and home != name and not own_base:
            yield _sentence([f"the plan's offload for {name}"], f"it is read from {home}")


def _sentence(names: list[str], reason: str) -> str:
    return f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}."


def _set_options(config: Config) -> list[str]:
    common, defaults = CommonOptions.of(config.algorithm), CommonOptions()
    changed = [name for name in COMMON if getattr(common, name) != getattr(defaults, name)]
    others = ("kl_coef", "kl_target", "clip", "clip_high", "overlong_tokens")
    return changed + [name for name in others if config.algorithm.get(name)]


def _tagged(tag: Tag) -> list[str]:
    return [name for name in KEYS if tag in tags_of(name)]


def _of_models(config: Config, graph: Graph) -> Iterator[Rule]:
    paths = {model: config.models[model].path for model in graph.models}
    actor, main = config.models["actor"], config.models[graph.main_model]
    for model in config.models:
        # A model without a path of its own starts from the actor's, which by default is tiny.
        lends = model == "actor" and {None, actor.path or TINY} & set(paths.values())
        if model not in graph.roles and not lends:
            yield f"{graph.name} has no {model} model in this run", [f"models.{model}."]
        if model not in graph.trained:
            yield f"{graph.name} does not train that model", [f"models.{model}.lr"]
        if not config.models[model].lora_rank:
            yield f"models.{model}.lora_rank is 0", [f"models.{model}.{n}" for n in LORA_KEYS]
    if "actor" not in graph.models and main.lora_rank != actor.lora_rank:
        yield f"{graph.name} trains the {graph.main_model}", ["models.actor.lora_rank"]
    # An lr that equals it may be `${train.lr}`.
    if all(config.models[m].lr not in (None, config.train.lr) for m in graph.trained):
        yield "each trained model has its own lr", ["train.lr"]


def _of_generation(config: Config, graph: Graph) -> Iterator[Rule]:
    if not graph.has(Kind.GENERATE):
        names = _tagged(Tag.SAMPLING)
        # Without a data file, it is the length of the answers.
        if config.data.path not in (None, SYNTHETIC):
            names.append("generation.max_new_tokens")
        yield f"{graph.name} generates nothing", names
    priced = any(getattr(config.workload, name) for name in TOOL_FIGURES)
    if not ((config.generation.has_tools or priced) and graph.has(Kind.GENERATE)):
        yield "this run has no tools", _tagged(Tag.TOOLS)
    if config.workload.force_lengths:
        yield "workload.force_lengths decides where answers end", ["generation.stop"]
    if not config.largest_sampler.temperature:
        yield "generation.temperature=0 is greedy", ["generation.top_k", "generation.top_p"]
    if config.eval.path and not config.eval_generation.temperature:
        names = ["eval.top_k", "eval.top_p"]
        names += ["eval.samples_per_prompt"] * (config.eval.samples_per_prompt != 1)
        yield "a greedy evaluation draws one answer", names
    if not any(call.drops_samples for call in graph.calls.values()):
        yield "no filter of the algorithm's drops samples", ["workload.dropped_share"]


def _of_correction(config: Config, graph: Graph) -> Iterator[Rule]:
    names = [f"algorithm.{name}" for name in COMMON]
    modes = {call.correction.mode for call in graph.calls.values() if call.correction}
    if not modes:
        yield f"no model of {graph.name} trains on answers that it sampled", names
    elif modes == {"none"}:
        chosen = CommonOptions.of(config.algorithm).correction
        if chosen == "none":
            yield "algorithm.correction is none", names[1:]
        elif chosen == "auto" and not graph.staleness.max_age:
            yield "algorithm.correction=auto corrects only stale samples", names[1:]
        else:
            yield "greedy answers get no importance weight", names
    elif "mask" not in modes:
        yield "only algorithm.correction=mask has a floor", ["algorithm.correction_floor"]


def _of_rewards(config: Config, graph: Graph) -> Iterator[Rule]:
    if not graph.has(Kind.REWARD):
        yield f"{graph.name} uses no reward", ["reward.", "workload.reward_seconds"]
    if not config.reward.fn:
        in_use = ["reward.on_error", "reward.try_first"] * bool(config.generation.environment)
        yield "reward.fn is not set", [n for n in _tagged(Tag.REWARD_FN) if n not in in_use]
    if not config.models["reward"].path:
        yield "models.reward.path is not set", ["reward.model_weight"]
    if all(spec.kind != "classifier" for spec in read_specs(config.reward)):
        yield "reward.fn names no classifier", ["reward.classifier_reads_prompt"]


def _of_data(config: Config, graph: Graph) -> Iterator[Rule]:
    if config.data.path == SYNTHETIC and config.eval.path in (None, SYNTHETIC):
        yield "synthetic data is random tokens", _tagged(Tag.DATA_FILE)
    if not RESPONSES_PER_ROW[graph.data]:
        reason = f"{graph.name} reads only prompts; generation.max_new_tokens limits its answers"
        yield reason, ["data.max_response_tokens"]
        yield f"{graph.name} reads only prompts", ["data.response_key"]
        # Without a column of its own, a prompt is the start that both answers share.
        if config.data.prompt_key:
            yield f"{graph.name} reads only prompts", ["data.chosen_key", "data.rejected_key"]
    if RESPONSES_PER_ROW[graph.data] == 2:
        yield f"{graph.name} reads data.chosen_key and data.rejected_key", ["data.response_key"]
    if not config.eval.path:
        yield "eval.path is not set", ["eval."]
    if config.workload.response_tokens is None:
        yield "workload.response_tokens is not set", ["workload.response_spread"]


def _of_training(config: Config, graph: Graph) -> Iterator[Rule]:
    if config.algorithm["module"] in _WITHOUT_KL:
        instead = "; algorithm.beta holds it to the reference" * ("beta" in config.algorithm)
        yield f"{graph.name} has no KL penalty{instead}", ["train.kl_coef", "algorithm.kl_coef"]
    if config.algorithm.get("kl_coef", config.train.kl_coef) != config.train.kl_coef:
        yield "algorithm.kl_coef takes its place", ["train.kl_coef"]
    if "ref" not in graph.roles and any(call.model == "ref" for call in graph.left_out.values()):
        yield "without a KL penalty no reference runs", ["train.ref_ema", "algorithm.kl_target"]
    if config.algorithm["module"] == "runtime.algorithms.cispo":
        yield "CISPO has only algorithm.ratio_cap", ["algorithm.clip", "algorithm.clip_high"]
    shared = SharedOptions.of(config.algorithm)
    if shared.overlong_tokens and not shared.overlong_penalty:
        yield "algorithm.overlong_penalty is 0", ["algorithm.overlong_tokens"]
    if not any(call.skips_by for call in graph.calls.values()):
        yield "this run skips no samples", ["workload.skipped_share"]
    if config.train.schedule == "constant":
        yield "train.schedule is constant", ["train.final_lr_share"]
    if not config.checkpoint.final:
        yield "checkpoint.final=false exports nothing", ["checkpoint.export_dtype"]


def _of_the_job(config: Config, graph: Graph) -> Iterator[Rule]:
    cluster = config.cluster
    if cluster.launcher == "local":
        yield "the ranks start on this machine; cluster=slurm submits", _tagged(Tag.SLURM)
    if cluster.device == "cpu":
        in_use = ["runtime.deterministic"] * config.generation.has_tools
        yield "cluster.device is cpu", [n for n in _tagged(Tag.CUDA) if n not in in_use]
    else:
        yield "cluster.device is cuda", ["runtime.count_tensors"]
    if not cluster.search_job:
        yield "cluster.search_job is false", ["cluster.search_partition"]
    if not graph.has(Kind.GENERATE) or config.workload.force_lengths:
        yield "no answers can grow in this run", ["search.replan"]
    if config.plan not in NAMED_PLANS:
        yield "a plan file is kept as it is written", ["search.replan"]
    if config.plan != "search":
        yield "only plan=search searches", ["search.proposals", "search.early_stop"]
