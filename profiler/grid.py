"""The sizes at which layers are measured. Each list ends where a run would take too long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from search.costs.collectives import TpTraffic
from search.costs.profile import Profile
from search.costs.roofline import roofline
from search.costs.shard_sizes import layer_elements, widths
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.sizes import SIZES

# Timed runs of each experiment, after a warm-up. A short experiment is repeated within a trial.
TRIALS, MIN_TRIAL_SECONDS = 3, 0.015
# Layers are timed on sequences of this length, and attention separately at other lengths.
SEQUENCE_TOKENS = 64
SHORT_CONTEXT = 32
_TOKENS = (4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_LENGTHS = (8, 64, 256, 1024, 4096, 16384)
_SEQUENCES = (1, 2, 4, 8, 12, 16, 32, 40, 64, 128, 256, 512)
_MAX_TOKENS = {"cpu": 2048, "cuda": 16384}
# Larger sizes are extrapolated, which holds once a size saturates the device. So a run below
# saturation may take longer.
_RUN_SECONDS, _UNSATURATED_RUN_SECONDS = 0.15, 1.5
_SATURATING_TOKENS, _SATURATING_SEQUENCES = {"cpu": 512, "cuda": 4096}, 64
# Enough layers run in turn to overflow the processor's cache, as a whole model's do.
_CACHE_BYTES, _MAX_LAYERS = 48e6, 8
# A GPU decodes a layer in microseconds. So several layers are replayed many times, over a KV cache
# that is far larger than the L2 cache. Their weights take at most a share of the memory.
_REPLAYS, _REPLAYED_SECONDS, _KV_CACHE_BYTES, _DECODING_SHARE = 20, 0.04, 2e9, 0.25
# In Triton's interpreter a run is slow at any size, which the datasheet does not know.
_INTERPRETED_TOKENS, _INTERPRETED_SEQUENCES = 512, 16


@dataclass(frozen=True, kw_only=True)
class Grid:
    # The layers that run in one timing: of a forward or backward pass, and of decoding.
    layers: int
    decode_layers: int
    # Decode steps in one timing.
    replays: int
    # What a cached token costs is measured on so many sequences, of this length.
    cached_sequences: int
    long_context: int
    # Attention is timed on at least so many tokens, and top-k and top-p on so many sequences.
    attention_tokens: int
    truncated_sequences: int
    # The sizes of a layer's passes, its attention, its decode step, the head and the sampler.
    tokens: list[int]
    lengths: list[int]
    sequences: list[int]
    head_tokens: list[int]
    head_sequences: list[int]
    # All trials of all experiments, by the datasheet.
    seconds: float


def grid_for(profile: Profile, spec: ModelSpec, traffic: TpTraffic) -> Grid:
    """`profile` is a datasheet, by which the time of each run is guessed."""
    sizes, own = SIZES[profile.device], widths(spec, traffic.tp)
    costs, saturating = roofline(profile, spec, traffic.tp), _SATURATING_TOKENS[profile.device]
    layer_bytes = layer_elements(spec, Layout(tp=traffic.tp)).total * profile.element_bytes
    layers = int(max(1, min(_CACHE_BYTES // layer_bytes + 1, _MAX_LAYERS, len(spec.layers) // 2)))
    max_tokens, max_num_seqs = _MAX_TOKENS[profile.device], sizes.max_num_seqs
    decode_layers, replays, cached_sequences, long_context = layers, 1, 16, 544
    attention_tokens, truncated = 512, 8

    def decode(sequences: int) -> float:
        return decode_layers * (costs.decode(sequences) + traffic.layer(sequences))

    if profile.device == "cuda":
        # With fewer, it is the kernels' launches that would be measured.
        attention_tokens, truncated = max_tokens, 256
        fitting = int(_DECODING_SHARE * profile.memory_gb * 1e9 // layer_bytes)
        decode_layers, cached_sequences = max(1, min(fitting, _MAX_LAYERS)), 64
        replays = min(int(_REPLAYED_SECONDS / decode(1)) + 1, _REPLAYS)
        position_bytes = own.cache * profile.element_bytes * decode_layers * cached_sequences
        long_context = min(max(int(_KV_CACHE_BYTES / position_bytes), 512), max_tokens)
    elif profile.interprets:
        layers, decode_layers, cached_sequences = 1, 1, 4
        max_tokens, max_num_seqs = _INTERPRETED_TOKENS, _INTERPRETED_SEQUENCES
    spent: list[float] = []

    def affordable(
        sizes: Sequence[int], limit: int, full: int, cost: Callable[[int], float], runs: int = 1
    ) -> list[int]:
        def allowed(size: int) -> bool:
            return cost(size) <= (_UNSATURATED_RUN_SECONDS if size <= full else _RUN_SECONDS)

        kept = [size for size in sizes if size <= limit and (size in sizes[:3] or allowed(size))]
        spent.extend(runs * cost(size) for size in kept)
        return kept

    def passes(n: int) -> float:
        return layers * (2 * costs.forward(n) + costs.backward(n) + 3 * traffic.layer(n))

    def attention(n: int) -> float:
        return max(attention_tokens, n) * (costs.attention(n) + costs.attention_backward(n))

    def head(n: int) -> float:
        return costs.head(n) + costs.head_train(n)

    batches = _SEQUENCES, max_num_seqs, _SATURATING_SEQUENCES
    return Grid(
        layers=layers,
        decode_layers=decode_layers,
        replays=replays,
        cached_sequences=cached_sequences,
        long_context=long_context,
        attention_tokens=attention_tokens,
        truncated_sequences=truncated,
        tokens=affordable(_TOKENS, max_tokens, saturating, passes),
        lengths=affordable(_LENGTHS, max_tokens, 2 * saturating, attention),
        sequences=affordable(*batches, decode, replays),
        head_tokens=affordable(_TOKENS, sizes.logit_tokens, saturating, head),
        head_sequences=affordable(*batches, costs.sample, replays),
        seconds=(1 + TRIALS) * float(sum(each + MIN_TRIAL_SECONDS for each in spent)),
    )
