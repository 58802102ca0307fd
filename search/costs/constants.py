"""Every constant of the estimator, by its origin.

What the model declares is in its spec, and the runtime's own sizes are in `search.plan.sizes`.
None was measured on a GPU with this runtime. A measured profile replaces the layers' times and
bytes, the links, and the rates of copying. The only constants fitted to step times describe
another runtime, ReaL, and are in benchmarks/published/real-a800.json.
"""

from typing import NamedTuple

from search.costs.profile import Overheads, Profile


class Card(NamedTuple):
    """A GPU's attainable speeds."""

    memory_gb: float
    matmul: float  # Dense bf16 FLOP/s.
    memory: float  # Bytes/s, like the rest.
    nvlink: float  # An all-reduce's bus bandwidth.
    adapter: float  # One network adapter.
    host: float  # To and from the host's memory.


class ByKernel(NamedTuple):
    """A constant that depends on whether an operation runs fused or as its plain torch twin."""

    operation: str
    fused: float
    twin: float

    def __call__(self, profile: Profile) -> float:
        return self.fused if profile.is_fused(self.operation) else self.twin


# Hardware. The H100's memory, matmul and memory rate are others' readings on one card, `nvlink` is
# reported in NVIDIA/nccl#1455, and `adapter` is for 400 Gb/s. The rest is assumed: no source is
# recorded for it.
CARDS = {
    "h100": Card(85.5, 798e12, 3e12, nvlink=370e9, adapter=47e9, host=50e9),
    "h200": Card(150.7, 798e12, 4.3e12, nvlink=370e9, adapter=47e9, host=50e9),
    "a100": Card(85.1, 290e12, 1.8e12, nvlink=230e9, adapter=23.5e9, host=24e9),
    "a100-40gb": Card(42.4, 290e12, 1.4e12, nvlink=230e9, adapter=23.5e9, host=24e9),
}
NVLINK_LATENCY = 6e-6  # Seconds: others' timing of a small all-reduce in a graph, on two H100s.

# Assumed, for GPUs.
MATMUL_EFFICIENCY = 0.75  # Share of a card's matmul rate that a model's matmuls sustain.
ATTENTION_EFFICIENCY = 0.42  # The same for flash attention.
FP32_SLOWDOWN = 14  # Matmul time without tensor cores, over that in bf16.
GPU_KERNEL_SECONDS = 3e-6  # The shortest kernel.
GPU_LAUNCH_SECONDS = 4e-4  # The host's time to launch one layer.
EXPERT_LAUNCHES = (1.5, 2.5)  # That of a layer of experts over it, by their kernels: ep = 1, above.
SEQUENCE_PARALLEL_LAUNCHES = 1.5  # The same with sequence parallelism, by its collectives.
HOST_READ_SECONDS = 1e-4  # The GPU idles while the host reads a layer's counts, and launches again.
GROUPED_EFFICIENCY = ByKernel("grouped_matmul", 0.8, 1)  # Its FLOP/s over a plain matmul's.
DUPLEX_EFFICIENCY = 0.8  # Share of a card's `host` rate that each way keeps while both are busy.
NODE_MEMORY_RATE = 400e9  # Bytes/s that a node's host memory reads and writes for all its GPUs.
ADAPTER_LATENCY = 15e-6  # Seconds, between nodes.
NCCL_MESSAGE_SECONDS = 5e-6  # One more message in a batch.
NODE_MEMORY_GB, NODE_DEVICES = 2000, 8  # Where nothing tells what a node has.
GPU_OVERHEADS = Overheads(
    action_seconds=3e-3,
    sample_seconds=1e-5,
    stage_seconds=5e-5,
    communicator_gb=0.6,
    reserve_gb=1.5,
    reserve_share=0.05,
    mapping_seconds=5e-3,
    process_gb=5.0,
)

# Assumed, for a server core with AVX2 and gloo.
CPU_MATMUL = {"float32": 85e9, "bfloat16": 10e9}  # FLOP/s of one thread.
CPU_ATTENTION_SLOWDOWN = 3  # Time for a FLOP of attention, over that of a matmul.
CPU_MEMORY = 9e9  # Bytes/s of one thread. It grows with the square root of the threads.
CPU_KERNEL_SECONDS = 2e-5  # The shortest torch operator.
GLOO_WITHIN = {"latency": 3e-4, "bandwidth": 1.5e9, "message_seconds": 5e-5}  # Seconds, bytes/s.
GLOO_ACROSS = {"latency": 4e-4, "bandwidth": 1e9, "message_seconds": 5e-5}
CPU_OVERHEADS = Overheads(
    action_seconds=2e-3, sample_seconds=2e-5, stage_seconds=2e-4, process_gb=0.6
)

# Assumed, for any device.
SETUP_SECONDS, TP_SETUP_SECONDS = 2e-4, 1e-3  # Building one layer's views, at tp = 1 and above.
HOST_TOKEN_SECONDS, HOST_TEXT_SECONDS = 1e-7, 1e-4  # A host call's Python: for a token; for a text.
STORAGE_RATE = 0.5e9  # Bytes/s that one node writes to shared storage.
EXPERT_LOAD_STD = 0.5  # Of a trained router's tokens for each expert, over their mean.
LORA_SETUP = 2.5  # Building the views of a layer with adapters, over those of one without.
ATTENTION_BACKWARD = 2.5  # Attention's backward time over its forward time: 5 matmuls against 2.

# Memory traffic and kernels: rough counts of the runtime's operators, compared with no timing.
NORM_MOVED = ByKernel("norm", 4.5, 7)  # Elements for each hidden unit, with the residual's sum.
SWIGLU_MOVED = ByKernel("swiglu", 3, 5)  # Elements for each unit of an MLP.
ROPE_MOVED = ByKernel("rope", 2, 8)  # Elements for each one that the kernel takes.
LOGPROBS_MOVED = ByKernel("logprobs", 8, 16)  # Bytes for each logit, like the next three.
SAMPLE_MOVED = 8
TOP_K_MOVED, TOP_P_MOVED = ByKernel("sample", 20, 30), ByKernel("sample", 24, 200)
CACHE_READS = ByKernel("paged_attention", 1, 3)  # Passes over the KV cache in a GPU's decode step.
GATHER_READS, SCATTER_READS = 2, 4  # Passes over a shared prompt's KV: forward, backward.
ROUTE_MOVED = ByKernel("route", 4, 12)  # Elements for each of a router's logits.
COMBINE_TWIN_MOVED = 7  # For each hidden unit and choice, where the twin sums a token's rows.
EXCHANGE_MOVED = 3  # For each hidden unit of a token that ep sends: gathered, and summed.
GROUPED_TILE = 128  # The most rows in a tile of the grouped matmul.
EMBED_BACKWARD_MOVED = 12  # Bytes for each hidden unit.
SOFTMAX_STATS_BYTES = 16  # What each tp rank gives the others for a token: four fp32 numbers.
SENT_CHOICE_BYTES = 8  # What ep sends for each choice of a token: its expert and its gate, in fp32.
ADAMW_MOVED = {"float32": 32, "bfloat16": 40}  # Bytes for each weight, with the gradient's norm.
WEIGHT_UPDATE_MOVED = 12  # The same for an EMA: it reads two fp32 numbers, and writes one.
LAYER_MESSAGES = 9  # A layer's parameters, each of which a reallocation sends by itself.
EXPERT_MESSAGES = 2  # The same for its experts, which are fused.
NORM_KERNELS = ByKernel("norm", 1, 2)  # Kernels in one pass, like all that follow.
SWIGLU_KERNELS = ByKernel("swiglu", 1, 2)
ROPE_KERNELS = ByKernel("rope", 1, 4)
ATTENTION_KERNELS, PADDED_ATTENTION_KERNELS = 2, 8  # In a layer; in one more call of the twin.
MATMUL_KERNELS = 2  # In a sublayer.
EXPERT_KERNELS = ByKernel("grouped_matmul", 4, 20)  # Beside `MATMUL_KERNELS`.
EXPERT_TWIN_KERNELS, CHOICE_TWIN_KERNELS = 3, 3  # More in the twins: for an expert; for a choice.
COUNT_KERNELS, EXCHANGE_KERNELS = 8, 12  # To count each rank's rows; around ep's all-to-alls.
STAGING_KERNELS = 8  # For a chunk of a host optimizer: its copies both ways, AdamW and the cast.
BORDER_KERNELS = 2  # Around a collective of sequence parallelism: an allocation and a copy.
LORA_KERNELS = (2, 6)  # For a linear layer's one adapter: forward, backward.
EMBED_KERNELS, HEAD_KERNELS = 4, 12
SAMPLE_KERNELS = ByKernel("sample", 5, 40)

# Activation memory: counts of the runtime's tensors. The profiler's tests hold the totals to the
# bytes that CPU ranks really take, where the twins run.
NORM_KEPT = ByKernel("norm", 2, 3)  # Elements for each hidden unit, saved for the backward pass.
SWIGLU_KEPT = ByKernel("swiglu", 3, 4)  # The same for each unit of an MLP.
ROPE_TWIN_KEPT = 3  # The same for each element of queries and keys, with attention's output.
ATTENTION_OUTPUT_KEPT = 1.1  # The same for each element of flash attention's output.
# Live elements in the forward pass, and beyond what was saved in the backward pass: for each hidden
# unit, each unit of an MLP, and each element of queries and keys.
STREAM_PEAKS, SWIGLU_PEAKS, ROPE_PEAKS = (3, 2), (4, 3), (5, 3)
ROUTE_BYTES = ByKernel("route", 4, 16)  # For each of a router's logits.
CHOICE_BYTES = 24  # For each choice of a token: its expert, its gate and its place among the rows.
EMBED_BACKWARD_BYTES = 8  # For each hidden unit: its gradient in fp32, before and after masking.
FINAL_NORM_BYTES = 16  # For each hidden unit.
LOGPROBS_COPIES = ByKernel("logprobs", 1, 2)  # Of the fp32 logits, in training.
SAMPLE_COPIES = ByKernel("sample", 1.02, 2.5)  # The same, in decoding.
LOGIT_COPY_BYTES = 4  # For each logit, where a temperature or a banned end token makes a copy.
TOP_K_BYTES, TOP_P_BYTES = 9, 46  # For each logit, in the sampler's twin.
TOP_P_BIN_BYTES = 24  # For each bin of a sequence: two int64 histograms, and a running sum.
INDEX_BYTES = 64  # For each token: its id, position and attention's indices.
GATHER_INDEX_BYTES, BLOCK_TABLE_BYTES = 8, 4  # For a gathered key; for a sequence's KV block.
CACHED_KEY_COPIES = 3  # Of a cached key that a chunk of prefill reads: gathered, joined, padded.
MASK_BUILDING_BYTES = 16  # For each key, while the paged attention twin builds its mask.
SPLIT_BYTES = 4.2  # For each query element and split of paged attention: fp32 partial sums.
LONG_ANSWER_COPIES = 6  # Of a token's hidden state, for an answer longer than a chunk of logits.
LOSS_BYTES = 64  # For each response token: its target, the loss's inputs, and its results.
STORED_TOKEN_BYTES = 8  # On the host and on disk: a sampled token and its log-prob.
ENGINE_TOKEN_BYTES = 80  # The same in the engine's lists, as Python's objects.
RECORD_COPIES = 3  # Of a round's recorded experts, while they are joined, sent or saved.

# Margins on working memory, for what is not counted. benchmarks.planner_accuracy checks them.
SMALL_BYTES = 32e3  # Added to all.
TRACED_MARGIN = 1.02  # A micro-batch that is a little worse than those that were traced.
CLOSED_FORM_MARGIN = 1.05  # So that the plan that ranks first seldom fails its exact price.

# Choices of the estimator itself.
DECODE_PHASES, COHORTS = 32, 24  # A round of generation is cut so: in time, and by its sequences.
DRAWN_ANSWERS, DRAWN_ROUNDS = 65536, (4, 512)  # To find the slowest replica: in all; min and max.
CACHE_MARGIN_STDS = 3  # Room in a KV cache beyond the prompts' mean demand, in standard deviations.
EFFICIENT_PREFILL_TOKENS = 4096  # A chunk of this size is on offer, however short the prompts are.
MAX_GATHERED_TOKENS = 65536  # With tools, chunks up to this size are on offer too.
PREFILL_CHUNKS = 16  # The smallest chunk on offer prefills the longest sequence in so many.

# Chosen to match runs of the real scheduler (test_generation_price.py).
IDLE_SEQUENCES = 0.5  # The room in a full cache that the next sequence is too long for.

# Measured on CPU ranks, with tools that import nothing, and rounded up.
TOOL_SERVER_BYTES, TOOL_WORKER_BYTES = 100e6, 4e6  # A replica's server; each forked worker.

# Chosen to match replays of the real batching on log-normal lengths (test_closed_forms.py). They
# only rank plans.
LONGEST_STDS = 0.55  # The longest of n samples is this many stds times log2(n) over their mean.
IMBALANCE = 0.25  # Samples by which the fullest dp replica is over the mean.
LOCKSTEP_SHARE = 0.7  # Of the longest micro-batch's excess over the mean, what an ep group waits.

# Chosen to match runs on CPU ranks. No fit is recorded.
CAUSAL_SKIP_TOKENS = 256  # Up to this length, torch's causal attention skips no masked key.
MEAN_PADDING = 1.1  # The attention twin's padded work over its useful work, on unequal lengths.
PADDED_BATCHES = 4  # Its calls, over √sequences × the lengths' coefficient of variation.
MAX_PADDED_VARIATION = 0.5  # A wider variation adds no calls.
