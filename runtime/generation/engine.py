"""The generation loop of one dp replica: schedule, prefill, decode, postprocess."""

from collections.abc import Callable

import torch

from runtime.generation.block_manager import BlockManager
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.model_runner import ModelRunner
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Sequence
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from search.plan.placement import Placement


@torch.no_grad()
def generate(
    stage: Stage,
    sequences: list[Sequence],
    params: SamplingParams,
    placement: Placement,
    graphs: CudaGraphs,
    on_finished: Callable[[list[Sequence]], None] | None = None,
) -> None:
    """Fills in each sequence's tokens, and on the last stage its log-probs.

    The scheduler runs once in a *round* of decode steps, as in vLLM's multi-step scheduling.
    """
    if not sequences:
        return
    for each in (each for each in sequences if each.tokens):  # A begun one shares no blocks.
        each.row = (each.row, each.sample)
    sizes = stage.device.sizes
    blocks = BlockManager(
        sequences, params.max_new_tokens, sizes.block_size, placement.cache_tokens
    )
    scheduler = Scheduler(sequences, blocks, sizes.max_num_seqs * stage.mesh.layout.pp)
    runner = ModelRunner(stage, params, graphs, blocks.num_blocks, blocks.max_table_width)
    while scheduler.waiting or scheduler.running:
        to_prefill, to_copy = scheduler.schedule()
        runner.prefill(to_prefill, placement.micro_batch_tokens)
        runner.kv_cache.copy_blocks(to_copy)
        remaining = params.max_new_tokens - min(len(each.tokens) for each in scheduler.running)
        tokens, logprobs = runner.decode(scheduler.running, min(sizes.round_steps, remaining))
        running = scheduler.running
        scheduler.postprocess(tokens, logprobs, params)
        done = [each for each in running if each.ended or len(each.tokens) == params.max_new_tokens]
        if done and on_finished:
            on_finished(done)
    stage.device.release(runner.kv_cache.tensor)
