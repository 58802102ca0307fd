"""Counts what preemption costs, by running the engine's scheduler without a model.

python -m benchmarks.preemption

Each line is one replica's call at a GPU's sizes, with a headroom of admission. `again` is the
tokens that are prefilled again, over those generated. The seconds are an estimate for a 7B model
on one H100, and serve only to compare the headrooms.
"""

import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np

from runtime.generation import scheduler as scheduling
from runtime.generation.block_manager import BlockManager, cache_blocks
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from search.plan.sizes import SIZES, headroom_tokens

_SIZES, _PROMPT, _GROUP = SIZES["cuda"], np.zeros(200, int), 8
# To read the weights, to compute a token, to read a cached token, and for a query-key pair.
_STEP_SECONDS, _TOKEN_SECONDS, _CACHED_SECONDS, _PAIR_SECONDS = 6e-3, 28e-6, 2e-8, 1e-9
# Answers, their mean and spread, the limit, and cache_tokens.
_CALLS = [
    (1024, 4000, 1.0, 30_000, 900_000),
    (512, 4000, 1.0, 30_000, 250_000),
    (128, 28_000, 0.2, 30_000, 900_000),
    (256, 8000, 0.0, 8000, 250_000),
]
_HEADROOMS: dict[str, Callable[[int, int], int]] = {
    "one round": lambda limit, steps: steps,
    "ours": headroom_tokens,
    "the limit": lambda limit, steps: limit,
}


def simulate(count: int, mean: int, spread: float, limit: int, cache_tokens: int) -> str:
    variance = np.log1p(spread**2)
    lengths = mean * np.random.default_rng(0).lognormal(-variance / 2, variance**0.5, count)
    sequences = [
        Sequence(sample=n, row=n // _GROUP, prompt=_PROMPT, seed=0, max_tokens=limit)
        for n in range(count)
    ]
    blocks = cache_blocks(sequences, _SIZES.block_size, cache_tokens)
    scheduler = scheduling.Scheduler(
        BlockManager(blocks, _SIZES.block_size), SamplingParams(max_new_tokens=limit), _SIZES
    )
    for each, length in zip(sequences, lengths, strict=True):
        each.forced_length = int(np.ceil(length))
        scheduler.add(each)
    seconds, again, rounds, started = 0.0, 0, 0, time.process_time()
    while scheduler.has_unfinished:
        work, batch = scheduler.schedule(), len(scheduler.running)
        for each, start, stop in work.prefills:
            seconds += (stop - start) * (_TOKEN_SECONDS + (start + stop) / 2 * _PAIR_SECONDS)
            again += (stop - start) * bool(each.tokens)
        reading = sum(each.num_prefilled for each in work.sequences) * _CACHED_SECONDS
        seconds += work.steps * (max(_STEP_SECONDS, batch * _TOKEN_SECONDS) + reading)
        scheduler.postprocess([[0] * work.steps] * batch, [[0.0] * work.steps] * batch)
        rounds += 1
    share = again / sum(len(each.tokens) for each in sequences)
    host = 1e3 * (time.process_time() - started) / rounds
    return (
        f"{scheduler.preemptions:5} preemptions, again {share:4.0%}, {seconds:5.0f} s; "
        f"{host:.2f} ms of this host a round"
    )


def main() -> None:
    for call in _CALLS:
        print("{} answers, mean {}, spread {}, limit {}, cache {}".format(*call))
        for name, headroom in _HEADROOMS.items():
            with patch.object(scheduling, "headroom_tokens", headroom):
                print(f"  {name:10}{simulate(*call)}")


if __name__ == "__main__":
    main()
