"""Qwen3-MoE: Qwen3's attention, and experts in all layers or in some."""

from search.plan.model.config import ModelConfig
from search.plan.model.spec import Layer, ModelSpec

NAME = "Qwen3Moe"
DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
}


def spec(config: ModelConfig) -> ModelSpec:
    bias = config.flag("attention_bias")
    # Unlike dense Qwen3, it has the window in all layers or in none.
    window = config.values["sliding_window"] if config.flag("use_sliding_window") else None
    attention = config.attention(qkv_bias=bias, out_bias=bias, qk_norm=True, window=window or None)
    count, step = config.expert_count(default=128), config.size("decoder_sparse_step")
    dense = config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(isinstance(each, int) for each in dense):
        raise ValueError(f"mlp_only_layers must be a list of layers' numbers, not {dense!r}.")

    def layer(number: int) -> Layer:
        if not count or number in dense or (number + 1) % step:
            return Layer(attention, config.swiglu())
        width, renormalise = config.size("moe_intermediate_size"), config.flag("norm_topk_prob")
        return Layer(attention, config.experts(count=count, width=width, renormalise=renormalise))

    return config.decoder(map(layer, range(config.depth)))
