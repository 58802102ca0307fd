"""`ModelSpec`: a decoder's architecture, which shards, training, checkpoints and costs all read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from search.plan.model.ends import Embedding, Head
from search.plan.model.experts import Experts
from search.plan.model.lora import Adapters, Lora
from search.plan.model.param import Param
from search.plan.model.sublayers import Attention, Norm, Rope, Sublayer, SwiGLU

_LAYERS = "model.layers."


def layer_param_name(layer: int, param: Param) -> str:
    return in_layer(layer, param.name)


def in_layer(layer: int, name: str) -> str:
    """The full name of a layer's parameter or module."""
    return f"{_LAYERS}{layer}.{name}"


def affects_results(name: str) -> bool:
    """Whether a stored tensor that a spec has no place for would change what the model computes."""
    return name.startswith((_LAYERS, "score.bias")) and not name.endswith("inv_freq")


class Layer(NamedTuple):
    """A layer's sublayers, in the order that they run. It does not know its number."""

    attention: Attention
    mlp: SwiGLU | Experts

    @property
    def params(self) -> list[Param]:
        """In the order of the flat buffer, by which checkpoints are divided among ranks."""
        return sorted((param for sublayer in self for param in sublayer.params), key=_place)


def _place(param: Param) -> tuple[bool, ...]:
    """Split matrices, split biases, norms, other biases. Fused parameters become neighbours."""
    vector, bias = len(param.shape) == 1, param.init == "zeros"
    return not param.split, vector, param.stored_as.transposed, bias, param.role != "norm"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head
    # What the names of transformers' classes start with.
    family: str = "Llama"
    max_positions: int = 131072

    def __post_init__(self) -> None:
        # Specs key the planner's caches. With equal layers as one object, they compare quickly.
        object.__setattr__(self, "layers", tuple(map(_interned, self.layers)))

    def __hash__(self) -> int:
        return hash((len(self.layers), self.embedding.hidden, self.head.scores))

    @property
    def hidden(self) -> int:
        return self.embedding.hidden

    @property
    def vocab(self) -> int:
        return self.embedding.vocab

    @property
    def tied(self) -> bool:
        return self.head.tied

    @property
    def scores(self) -> bool:
        return self.head.scores

    @property
    def head_params(self) -> tuple[Param, Param]:
        """The final norm and the projection."""
        norm = replace(self.head.norm.param(self.hidden), trainable=not self.has_lora)
        return norm, self.head.projection(self.embedding)

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """Those of all layers, in the order that they run."""
        return tuple(sublayer for layer in self.layers for sublayer in layer)

    @cached_property
    def max_tp(self) -> int:
        return min(sublayer.max_tp for sublayer in self.sublayers)

    @cached_property
    def routed(self) -> dict[int, Experts]:
        """The layers that have experts, by their numbers."""
        return {n: each.mlp for n, each in enumerate(self.layers) if isinstance(each.mlp, Experts)}

    @cached_property
    def experts(self) -> Experts | None:
        """Those of the first layer that has any."""
        return next(iter(self.routed.values()), None)

    @property
    def rope(self) -> Rope | None:
        """That of the first layer that has one."""
        return next(filter(None, (layer.attention.rope for layer in self.layers)), None)

    def with_head(self, **changes: Any) -> "ModelSpec":
        return replace(self, head=replace(self.head, **changes))

    @property
    def has_lora(self) -> bool:
        return not self.embedding.trainable

    @cached_property
    def base(self) -> "ModelSpec":
        """The model without its adapter."""
        return self._with_adapters(lambda layer, sublayer: None) if self.has_lora else self

    @cached_property
    def modules(self) -> tuple[str, ...]:
        """The full names of those that can have an adapter."""
        numbered = ((n, each) for n, layer in enumerate(self.layers) for each in layer)
        return tuple(in_layer(n, module) for n, each in numbered for module in each.targets)

    @property
    def adapted_modules(self) -> list[str]:
        numbered = ((n, each.lora) for n, layer in enumerate(self.layers) for each in layer)
        return [in_layer(n, module) for n, lora in numbered if lora for module in lora.modules]

    @property
    def adapters(self) -> Adapters:
        """Under LoRA: the first sublayer's, for the rank and the scale that all share."""
        assert self.sublayers[0].lora
        return self.sublayers[0].lora

    def with_lora(self, lora: Lora) -> "ModelSpec":
        """The model frozen, but for adapters and a score head. A bad target raises ValueError."""
        chosen = lora.select(self.modules)

        def adapters(layer: int, sublayer: Sublayer) -> Adapters:
            named = {each for each in sublayer.targets if in_layer(layer, each) in chosen}
            return sublayer.adapters(lora, named)

        return self._with_adapters(adapters)

    def _with_adapters(self, adapters: Callable[[int, Sublayer], Adapters | None]) -> "ModelSpec":
        layers = tuple(
            Layer._make(replace(each, lora=adapters(n, each)) for each in layer)
            for n, layer in enumerate(self.layers)
        )
        embedding = replace(self.embedding, trainable=not layers[0].attention.lora)
        return replace(self, embedding=embedding, layers=layers)


@cache
def _interned(layer: Layer) -> Layer:
    return layer


def uniform_spec(
    *,
    layers: int,
    hidden: int,
    mlp: int,
    vocab: int,
    tied: bool = False,
    scores: bool = False,
    mlp_bias: bool = False,
    norm_eps: float = 1e-6,
    **attention: Any,
) -> ModelSpec:
    """A model whose layers are all alike, from its sizes and the fields of its `Attention`."""
    first, second = Norm("input_layernorm", norm_eps), Norm("post_attention_layernorm", norm_eps)
    layer = Layer(
        Attention(hidden=hidden, norm=first, **attention),
        SwiGLU(hidden=hidden, norm=second, width=mlp, bias=mlp_bias),
    )
    return ModelSpec(
        embedding=Embedding(vocab=vocab, hidden=hidden),
        layers=(layer,) * layers,
        head=Head(norm=Norm("model.norm", norm_eps), scores=scores, tied=tied),
    )
