"""transformers' config.json, and the parts of a spec that most families read from it alike."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.convert import convert
from conf.files import reading
from search.plan.model.ends import Embedding, Head
from search.plan.model.experts import Experts
from search.plan.model.spec import Layer, ModelSpec
from search.plan.model.sublayers import Attention, Norm, Rope, SwiGLU

_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor",),
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
_SHARED_EXPERTS = ("shared_expert_intermediate_size", "n_shared_experts", "num_shared_experts")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as text:
        return convert(json.loads(text), dict[str, Any], file=path)


@dataclass(frozen=True)
class ModelConfig:
    """A missing key raises KeyError, and a value that is not supported a ValueError naming it."""

    values: dict[str, Any]
    family: str = "Llama"
    # Whether the model is wanted with a head that scores.
    scores: bool = False

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers")

    def size(self, key: str) -> int:
        if not isinstance(size := self.values[key], int) or size < 1:
            raise ValueError(f"{key} must be a positive whole number, not {size!r}.")
        return size

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

    def attention(self, **options: Any) -> Attention:
        """`options` are further fields of `Attention`."""
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        kv_heads = self.values.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot be grouped over {kv_heads} key-value heads.")
        return Attention(
            hidden=hidden,
            norm=self._norm("input_layernorm"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=self.values.get("head_dim") or hidden // heads,
            **{"rope": self._rope(), **options},
        )

    def swiglu(self, *, bias: bool = False) -> SwiGLU:
        self._check_activation()
        return SwiGLU(
            hidden=self.size("hidden_size"),
            norm=self._norm("post_attention_layernorm"),
            width=self.size("intermediate_size"),
            bias=bias,
        )

    def expert_count(self, default: int) -> int:
        """transformers has written it under two names, and reads both."""
        given = {self.values[key] for key in _EXPERT_COUNTS if key in self.values}
        if len(given) > 1:
            raise ValueError(f"{' and '.join(_EXPERT_COUNTS)} differ, and both count the experts.")
        if not isinstance(count := given.pop() if given else default, int) or count < 0:
            raise ValueError(f"the number of experts must be a whole number, not {count!r}.")
        return count

    def experts(self, *, count: int, **options: Any) -> Experts:
        """`options` are further fields of `Experts`."""
        self._check_activation()
        for key in filter(self.flag, _SHARED_EXPERTS):
            raise ValueError(f"shared experts ({key}) are not supported.")
        if (top_k := self.size("num_experts_per_tok")) > count:
            raise ValueError(f"num_experts_per_tok is {top_k}, and there are {count} experts.")
        return Experts(
            hidden=self.size("hidden_size"),
            norm=self._norm("post_attention_layernorm"),
            count=count,
            top_k=top_k,
            **options,
        )

    def decoder(self, layers: Iterable[Layer]) -> ModelSpec:
        """The layers, between the usual embedding and head."""
        vocab, pad = self.size("vocab_size"), self.values.get("pad_token_id")
        pad = pad % vocab if isinstance(pad, int) else None
        tied = self.flag("tie_word_embeddings") and not self.scores
        return ModelSpec(
            embedding=Embedding(vocab=vocab, hidden=self.size("hidden_size"), pad_token=pad),
            layers=tuple(layers),
            head=Head(norm=self._norm("model.norm"), scores=self.scores, tied=tied),
            family=self.family,
            max_positions=self._max_positions,
        )

    @property
    def _max_positions(self) -> Any:
        return self.values.get("max_position_embeddings", 131072)

    def _check_activation(self) -> None:
        if (activation := self.values.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise ValueError(f"hidden_act {activation} is not supported, only silu.")

    def _norm(self, name: str) -> Norm:
        return Norm(name, float(self.values.get("rms_norm_eps", 1e-6)))

    def _rope(self) -> Rope:
        """transformers 4 writes rope_theta and rope_scaling; 5 writes rope_parameters."""
        get = self.values.get
        given = get("rope_scaling") or get("rope_parameters") or {}
        rope = {name: value for name, value in given.items() if value is not None}
        rope.setdefault("rope_theta", get("rope_theta") or 10000.0)
        kind = rope.setdefault("rope_type", rope.pop("type", "default"))
        if kind not in _ROPE_NEEDS:
            raise ValueError(f"rope type {kind} is not supported, only {', '.join(_ROPE_NEEDS)}.")
        if (rope.get("partial_rotary_factor") or get("partial_rotary_factor") or 1) != 1:
            raise ValueError("partial_rotary_factor is not supported.")
        for name in _ROPE_NEEDS[kind]:
            if name not in rope:
                raise ValueError(f"rope type {kind} needs {name}.")
        for name, value in rope.items():
            if isinstance(value, dict | list):
                raise ValueError(f"the rope parameter {name} is not supported.")
        return Rope(tuple(sorted(rope.items())), self._max_positions)
