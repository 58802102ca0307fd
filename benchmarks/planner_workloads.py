"""The jobs and the plans that `planner_accuracy` runs."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from conf.compose import compose
from search.plan.graph import Graph, Kind
from search.plan.plan import NAMED_PLANS
from toolkit.inputs.check import Checked, check_inputs
from toolkit.inputs.models import SHAPES, TINY


def _model(kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip((*names, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    return {"model_type": kind, "max_position_embeddings": 4096, "eos_token_id": 2, **shape, **more}


MODELS = {
    "untied": _model("llama", 256, 768, 4, 8, 4, 4096),
    # As in SmolLM2, tp=2 divides the 3 key-value heads unevenly.
    "tied": _model("llama", 192, 512, 6, 6, 3, 8192, tie_word_embeddings=True),
    # 6 of SmolLM2-135M's 30 layers.
    "wide": _model("llama", 576, 1536, 6, 9, 3, 49152, tie_word_embeddings=True),
    "windowed": _model("mistral", 128, 448, 8, 4, 2, 2000, sliding_window=64),
    "qwen3": _model("qwen3", 320, 896, 5, 8, 2, 6000, head_dim=64),
    "qwen2": _model("qwen2", 224, 1120, 7, 7, 1, 3000),
    "smollm3": _model("smollm3", 256, 640, 8, 8, 2, 12000, pad_token_id=0),
    # Its first layer is dense.
    "qwen3-moe": _model(
        "qwen3_moe",
        *(256, 768, 4, 8, 4, 4096),
        head_dim=32,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=192,
        mlp_only_layers=[0],
    ),
    # Two ranks divide its 5 experts unevenly.
    "mixtral": _model(
        "mixtral", 192, 512, 4, 6, 2, 3000, num_local_experts=5, num_experts_per_tok=2
    ),
}


@dataclass(frozen=True)
class Scenario:
    algorithm: str
    model: str
    # Prompt and response tokens. None takes pairs of very unequal lengths from a file.
    lengths: tuple[int, int] | None
    keys: str
    # It came after the estimator's constants were set. Never tune one on it.
    held_out: bool = False
    plans: tuple[str, ...] = (*NAMED_PLANS, "one-device", "dp", "pp", "mixed")


WORKLOADS = {
    "ppo": Scenario("ppo", "untied", (32, 24), "train.batch_size=12 train.minibatches=2"),
    "dpo": Scenario("dpo", "untied", (32, 48), "train.batch_size=8"),
    "grpo": Scenario(
        "grpo", "tied", (48, 16), "train.batch_size=4 generation.samples_per_prompt=4"
    ),
    "remax": Scenario("remax", "tied", (24, 20), "train.batch_size=8 generation.top_p=0.9"),
    "grpo-wide": Scenario(
        "grpo", "wide", (128, 12), "train.batch_size=2 generation.samples_per_prompt=8"
    ),
    "dpo-ragged": Scenario("dpo", "windowed", None, "train.batch_size=8"),
    "sft-long": Scenario("sft", "windowed", (256, 1280), "train.batch_size=2"),
    "rm-ragged": Scenario("rm", "qwen3", None, "train.batch_size=6", held_out=True),
    "ppo-epochs": Scenario(
        "ppo", "qwen2", (20, 40), "train.batch_size=6 train.epochs=2", held_out=True
    ),
    "grpo-nope": Scenario(
        "grpo",
        "smollm3",
        (72, 36),
        "train.batch_size=3 generation.samples_per_prompt=3 generation.top_k=40 train.ref_ema=0.1",
        held_out=True,
    ),
}
_GRPO, _LORA = "train.batch_size=4 generation.samples_per_prompt=4", "models.actor.lora_rank=8"
# Experts, LoRA, sequence parallelism and the host optimizer.
KINDS = {
    "grpo-experts": Scenario(
        "grpo", "qwen3-moe", (48, 16), _GRPO, plans=("search", "one-device", "tp", "ep")
    ),
    "dpo-experts": Scenario(
        "dpo", "mixtral", None, "train.batch_size=6", plans=("search", "tp", "ep", "pp")
    ),
    "grpo-lora": Scenario(
        "grpo",
        "untied",
        (48, 16),
        f"{_GRPO} {_LORA}",
        plans=("search", "one-device", "tp", "mixed"),
    ),
    "dpo-lora": Scenario(
        "dpo",
        "qwen3",
        None,
        f"train.batch_size=6 {_LORA} models.actor.lora_targets=[q_proj,v_proj]",
        held_out=True,
        plans=("search", "pp"),
    ),
    "sft-memory": Scenario(
        "sft", "untied", (64, 448), "train.batch_size=2", plans=("search", "sequence", "host")
    ),
}
WORKLOADS |= KINDS
# By the kind of call.
BY_HAND: dict[str, dict[Kind, dict[str, int]]] = {
    "one-device": {kind: {} for kind in Kind},
    "dp": {kind: {"dp": 2} for kind in Kind},
    "pp": {kind: {"pp": 2} for kind in Kind},
    "tp": {kind: {"tp": 2} for kind in Kind},
    "ep": {kind: {"dp": 2, "ep": 2} for kind in Kind},
    "sequence": {Kind.TRAIN: {"tp": 2, "sequence_parallel": True}},
    "host": {Kind.TRAIN: {"dp": 2, "host_optimizer": True}},
    "mixed": {
        Kind.GENERATE: {"dp": 2},
        Kind.INFER: {"first_device": 1, "offload": True},
        Kind.TRAIN: {"pp": 2, "recompute": True, "micro_batch_tokens": 160},
    },
}
PLANS = (*NAMED_PLANS, *BY_HAND)


def checked_job(name: str, folder: Path, keys: list[str]) -> Checked:
    """`folder` takes its model, its data and its profile."""
    workload = WORKLOADS[name]
    model = shutil.copytree(SHAPES / TINY, folder / "models" / workload.model, dirs_exist_ok=True)
    (model / "config.json").write_text(json.dumps(MODELS[workload.model]))
    overrides = [
        *f"algorithm={workload.algorithm} {workload.keys} search.learn=false".split(),
        *(f"models.actor.path={model}", "models.actor.random_weights=true"),
        *("checkpoint.final=false", f"cache_dir={folder / 'cache'}"),
        *("cluster.devices_per_node=2", "cluster.threads=1"),
        *(_synthetic(*workload.lengths) if workload.lengths else [f"data.path={_pairs(folder)}"]),
    ]
    return check_inputs(compose([*overrides, *keys]))


def plan_key(name: str, graph: Graph, run: Path) -> str:
    """The value of `plan=`. A plan by hand is written into the run's folder."""
    if name not in BY_HAND:
        return name
    run.mkdir(parents=True, exist_ok=True)
    calls = {call: BY_HAND[name][graph.calls[call].kind] for call in graph.placed}
    (path := run / "given.json").write_text(json.dumps({"format": 1, "calls": calls}))
    return str(path)


def _synthetic(prompt: int, response: int) -> list[str]:
    return [
        *("data.path=synthetic", f"workload.prompt_tokens={prompt}"),
        *(f"workload.response_tokens={response}", f"generation.max_new_tokens={response}"),
        f"generation.min_new_tokens={response}",
    ]


def _pairs(folder: Path) -> Path:
    random = Random(0)

    def text() -> str:
        return "".join(random.choices("abcdef", k=min(250, int(random.lognormvariate(4, 0.6)))))

    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(256)]
    (path := folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path
