"""A profile: what layers and links cost on some hardware, and the file that holds it."""

from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from conf.convert import Bounds
from conf.files import read_as, write_document
from conf.schema import ELEMENT_BYTES
from search.costs.curve import Curve
from search.costs.network import Interconnect
from search.plan.kernels import TRITON, TWIN, with_experts
from search.plan.model.experts import Experts
from search.plan.model.spec import Layer, ModelSpec
from search.plan.model.sublayers import SwiGLU
from search.plan.sizes import SIZES


@dataclass(frozen=True, kw_only=True)
class Rates:
    """One device's sustained speed, in operations or bytes a second."""

    matmul: float
    attention: float
    memory: float
    # To and from the host's memory.
    host: float
    # Each way, while all of a node's devices copy in both directions. 0 is half of `host`.
    streaming: float = 0.0
    # The least time of a kernel on the device.
    kernel_seconds: float
    # The host's time to launch one layer's kernels, which the device cannot outrun.
    launch_seconds: float

    def __post_init__(self) -> None:
        if min(self.matmul, self.attention, self.memory, self.host) <= 0:
            raise ValueError("rates must be above 0")


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """What the runtime adds to the layers."""

    action_seconds: float
    sample_seconds: float
    # For each micro-batch or decode step on each stage, where `prepare` is not measured.
    stage_seconds: float
    communicator_gb: float = 0.0
    # The CUDA context and libraries' workspaces, and the allocator's loss as a share of all.
    reserve_gb: float = 0.0
    reserve_share: float = 0.0
    # Taking a GB from torch's allocator for an arena, and giving it back.
    mapping_seconds: float = 0.0
    # A rank's host memory, before it holds any tensor.
    process_gb: float


@dataclass(frozen=True, kw_only=True)
class Techniques:
    """How the runtime that a profile describes differs from this one, whose are the defaults."""

    graph_capture: bool = True
    sequence_parallel: bool = False
    # Recomputation also runs a layer's last matmul, whose result the backward pass never reads.
    recomputes_output: bool = False
    # By kind of call, where a runtime has this fixed rule in place of micro_batch_tokens.
    micro_batches_per_stage: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LayerCosts:
    """One kind of layer on the fullest tp rank, without its collectives. Curves give seconds."""

    tp: int
    # With ep, each of so many replicas has the tokens that a curve is read at.
    ep: int = 1
    # What every stage works out about a micro-batch, by tokens, or a decode step, by sequences.
    prepare: Curve
    prepare_decode: Curve
    # One layer apart from its attention, by tokens. `forward_kept` keeps what `backward` needs.
    forward: Curve
    forward_kept: Curve
    backward: Curve
    # Its attention for one token, by the length of the sequence.
    attention: Curve
    attention_backward: Curve
    # What one more call of a CPU's kernel adds, in either direction.
    attention_call_seconds: float = 0.0
    # One layer's decode step by sequences, and what each token in their caches adds.
    decode: Curve
    cached_token_seconds: float
    # The embedding and the head by tokens; the head's training includes its backward pass.
    embed: Curve
    embed_backward: Curve
    head: Curve
    head_train: Curve
    # The head and the sampler by sequences, and what truncation adds for each.
    sample: Curve
    top_k_seconds: float
    top_p_seconds: float
    # Building one layer's views, at the start of a call.
    setup_seconds: float
    # For one weight: clearing its gradient, and the optimizer's update.
    clear_seconds: float
    update_seconds: float
    # Bytes for each token: kept by a layer for its backward pass, and in use during a pass.
    kept_bytes: float
    forward_bytes: float
    backward_bytes: float
    head_bytes: float
    head_train_bytes: float
    sample_bytes: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    # `measured`, `datasheet`, or `fitted` to someone's step times.
    source: str
    hardware: str
    device: str
    dtype: str
    notes: tuple[str, ...] = ()
    # Of one GPU, or of a whole CPU node.
    memory_gb: float
    rates: Rates
    overheads: Overheads
    techniques: Techniques = field(default_factory=Techniques)
    # The implementation of each operation. Where this is empty, a GPU had flash attention.
    kernels: dict[str, str] = field(default_factory=dict)
    network: Interconnect
    # Contention among CPU ranks: how much slower each is, by the number that are busy.
    crowding: Curve | None = None
    # All the nodes are one machine, as in a test cluster.
    one_host: bool = False
    # Measured layers, by `layer_key`. Without them, `roofline` derives them from the rates.
    layers: dict[str, tuple[LayerCosts, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.device not in SIZES or self.dtype not in ELEMENT_BYTES:
            raise ValueError("device must be cpu or cuda, and dtype float32 or bfloat16")
        if min(self.network.within.ranks, self.network.across.ranks) < 2:
            raise ValueError("a link joins at least 2 ranks")
        if min(self.memory_gb, self.network.adapters) <= 0:
            raise ValueError("memory_gb and network.adapters must be above 0")

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def state_bytes(self) -> int:
        """AdamW's for each weight: two fp32 moments, and a master unless the weight is fp32."""
        return 8 if self.element_bytes == 4 else 12

    @property
    def widened_bytes(self) -> int:
        """For each element of a matmul's operand: the fp32 copy that its twin makes in bf16."""
        return 4 if self.element_bytes < 4 and not self.is_fused("matmul") else 0

    @property
    def captures(self) -> bool:
        """Whether decoding runs in CUDA graphs."""
        return self.device == "cuda" and self.techniques.graph_capture

    @property
    def is_other_runtime(self) -> bool:
        """Whether it describes someone else's runtime, which lacks the choices of this one."""
        return bool(self.techniques.micro_batches_per_stage)

    @property
    def interprets(self) -> bool:
        """Whether its kernels run in Triton's interpreter."""
        return self.device == "cpu" and TRITON in self.kernels.values()

    def is_fused(self, operation: str) -> bool:
        """Whether a fast kernel runs the operation, and not its plain torch twin."""
        if self.kernels:
            return with_experts(self.kernels).get(operation, TWIN) != TWIN
        return self.device == "cuda" and operation in ("attention", "paged_attention", "matmul")

    def save(self, path: Path) -> None:
        write_document(path, asdict(self))

    @staticmethod
    def load(path: Path) -> "Profile":
        return read_as(path, Profile, Bounds(min=0))


@lru_cache(maxsize=64)
def layer_kinds(spec: ModelSpec) -> dict[str, ModelSpec]:
    """For each kind of layer, by its key in a profile: the model with only those layers.

    They have no sliding window, whose effect the estimator works out from full attention's curve.
    """
    kinds: dict[str, list[Layer]] = {}
    for layer in spec.layers:
        full = layer._replace(attention=replace(layer.attention, window=None))
        kinds.setdefault(layer_key(spec, layer), []).append(full)
    return {key: replace(spec, layers=(each[0],) * len(each)) for key, each in kinds.items()}


def layer_key(spec: ModelSpec, layer: Layer) -> str:
    """All that the costs of a layer and of the model's ends depend on. Profiles store it."""
    attention, mlp = layer
    flags = {
        "qkv_bias": attention.qkv_bias,
        "out_bias": attention.out_bias,
        "mlp_bias": isinstance(mlp, SwiGLU) and mlp.bias,
        "qk_norm": attention.qk_norm,
        "scores": spec.scores,
        "logits": not spec.scores,
    }
    heads = f"{attention.heads}/{attention.kv_heads}x{attention.head_dim}"
    width = f"mlp={mlp.width}"
    if isinstance(mlp, Experts):
        width = f"experts={mlp.top_k}/{mlp.count}x{mlp.width}"
    sizes = f"hidden={spec.hidden} {width} heads={heads} vocab={spec.vocab}"
    words = [sizes, *filter(flags.get, flags)]
    if attention.lora:
        names = [
            module.rpartition(".")[2] + "*2" * (module in each.lora.doubled)
            for each in layer
            if each.lora
            for module in each.lora.modules
        ]
        words.append(f"lora={attention.lora.rank}:{','.join(names)}")
    return " ".join(words)
