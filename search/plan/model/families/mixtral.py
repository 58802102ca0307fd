"""Mixtral: Mistral's attention, and experts in every layer."""

from search.plan.model.config import ModelConfig
from search.plan.model.spec import Layer, ModelSpec

NAME = "Mixtral"
DEFAULTS = {
    "num_key_value_heads": 8,
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 2,
}


def spec(config: ModelConfig) -> ModelSpec:
    attention = config.attention(window=config.values["sliding_window"] or None)
    experts = config.experts(
        count=config.expert_count(default=8),
        width=config.size("intermediate_size"),
        module="block_sparse_moe",
        stored_names=("w1", "w3", "w2"),
    )
    return config.decoder([Layer(attention, experts)] * config.depth)
