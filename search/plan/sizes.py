"""The runtime's fixed sizes on each kind of device, which the estimator must know too."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    # Tokens in a block of the KV cache.
    block_size: int
    # Decode steps between two runs of the scheduler.
    round_steps: int
    # Tokens whose logits exist at once.
    logit_tokens: int
    # In one decode step of one stage.
    max_num_seqs: int
    # The most weights whose state a host optimizer moves in one copy.
    optimizer_chunk: int


SIZES = {
    "cpu": Sizes(
        block_size=16, round_steps=8, logit_tokens=256, max_num_seqs=256, optimizer_chunk=1 << 17
    ),
    "cuda": Sizes(
        block_size=16, round_steps=16, logit_tokens=2048, max_num_seqs=512, optimizer_chunk=1 << 23
    ),
}
_MAX_HEADROOM = 512
# After so many rounds with its tools, a sequence gives its KV blocks to one that waits for them:
# about when holding them has cost as much as prefilling them again.
PARKED_ROUNDS = 32
# Captured decode steps have one of these batch sizes, or a multiple of the last.
GRAPH_BATCHES = (1, 4, 16, 32, 64)
# Their block tables are a multiple of this wide.
GRAPH_TABLE_BLOCKS = 16
# Flash-decoding splits a context into runs of tokens, to have about four programs for each of an
# H100's multiprocessors, and so that one long sequence does not hold up a step.
SHORTEST_SPLIT, LONGEST_SPLIT = 256, 4096
_FILLING_PROGRAMS, _MAX_SPLITS = 512, 64
# Each dp rank's part of a bucket of the flat buffer is a multiple of so many elements.
BUCKET_ALIGNMENT = 64
# A host optimizer has so many chunks on the device: one arrives, one is updated, and one leaves.
STAGING_SLOTS = 3
# It cuts a small state into this many, so that the device never holds most of it.
_MIN_CHUNKS = 16
# The attention twin pads sequences into one batch while its work grows by at most this factor.
MAX_ATTENTION_PADDING = 1.2
# In prefill, it masks at most this many query-key pairs at once.
MAX_MASK_PAIRS = 1 << 24
# On a CPU, so many sequences may gather their KV blocks together. Gathering a block and reading it
# costs as much as this many more sequences that attend to it.
BUNDLE_SIZES, BLOCK_READ_COST = (2, 3, 4, 5, 8), 8
# Top-p finds its threshold by histograms over digits of this many bits.
DIGIT_BITS = 12
# A rank has room for this many times an even share of a pass's token-expert pairs.
EXPERT_HEADROOM = 2


def staged_weights(owned: Any, sizes: Sizes) -> Any:
    """The weights in a chunk of a host optimizer that has the state of `owned`, or of an array."""
    blocks = np.maximum(1, -(-owned // (_MIN_CHUNKS * BUCKET_ALIGNMENT)))
    return np.minimum(blocks * BUCKET_ALIGNMENT, sizes.optimizer_chunk)


def graph_batch(sequences: int) -> int:
    """The size that a batch is padded to, so that a few CUDA graphs serve all."""
    rounded = sequences + -sequences % GRAPH_BATCHES[-1]
    return next((size for size in GRAPH_BATCHES if sequences <= size), rounded)


def context_splits(programs: int, max_context: int) -> tuple[int, int]:
    """The splits that fill a GPU, at `programs` for each; and those of the longest context."""
    filling = -(-_FILLING_PROGRAMS // max(1, programs))
    wanted = max(filling, -(-max_context // LONGEST_SPLIT))
    return filling, min(wanted, -(-max_context // SHORTEST_SPLIT), _MAX_SPLITS)


def expert_slice(tokens: int, top_k: int, experts: int, own: int) -> int:
    """How many of a pass's `tokens` a rank with `own` experts has room for, however they choose."""
    return min(tokens, -(-EXPERT_HEADROOM * tokens * max(top_k, own) // experts)) if own else tokens


def expert_rows(tokens: int, top_k: int, experts: int, own: int, ep: int) -> int:
    """The most token-expert pairs that a rank computes at once, outside decoding.

    `tokens` are those of the ep group's longest pass, and `own` the most experts on a rank of it.
    A pass that would give any rank more runs in slices of `expert_slice` tokens, and keeps nothing.
    """
    return ep * expert_slice(tokens, top_k, experts, own) * min(top_k, own)


def headroom_tokens(limit: int, round_steps: int) -> int:
    """A sequence is admitted only if the KV cache lets all that run decode this many more tokens.

    `limit` is where a sequence pauses or is cut off. Less headroom preempts more, and more leaves
    the cache idle: see `benchmarks/preemption.py`.
    """
    return max(round_steps, min(limit // 16, _MAX_HEADROOM))


def blocks_needed(prompt_tokens: int, new_tokens: int, block_size: int) -> tuple[int, int]:
    """The KV blocks that a prompt's responses share, and those that each has to itself at most.

    A prompt's last token is not prefilled: it is the first input of decoding.
    """
    shared, rest = divmod(prompt_tokens - 1, block_size)
    return shared, -(-(rest + new_tokens) // block_size)
