"""Runs an engine over one call's sequences."""

from collections.abc import Callable, Iterable

from runtime.distributed.lockstep import largest
from runtime.generation.block_manager import cache_blocks
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.engine import Engine
from runtime.generation.expert_recorder import ExpertRecorder
from runtime.generation.sequence import Sequence
from runtime.generation.stop_strings import StopStrings
from runtime.generation.tool_loop import ToolLoop
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from search.plan.placement import Placement
from search.plan.sizes import blocks_needed


def generate(
    stage: Stage,
    sequences: list[Sequence],
    params: SamplingParams,
    placement: Placement,
    graphs: CudaGraphs,
    on_finished: Callable[[list[Sequence]], None] | None = None,
    *,
    stop: StopStrings | None = None,
    max_prompt_tokens: int = 0,
    records: bool = False,
    tools: ToolLoop | None = None,
) -> int:
    """Fills in each sequence's tokens, and on the last stage its log-probs. Counts preemptions.

    `on_finished` hears of those that have ended or reached `max_new_tokens`, not of those that
    pause. Calls with the same `max_prompt_tokens`, a bound on their prompts, share CUDA graphs.
    `records` also fills in the sequences' experts.
    """
    for each in sequences:
        each.max_tokens = min(each.max_tokens, params.max_new_tokens)
    sequences = [each for each in sequences if each.remaining > 0 and not each.ended]
    longest = max([max_prompt_tokens, *(len(each.prompt) for each in sequences)])
    # The ranks of an ep group must capture the same graphs, so their block tables have one width.
    count, longest = largest(stage.mesh, [len(sequences), longest])
    if not count:
        return 0
    recorder = ExpertRecorder(stage, sequences) if records else None
    block_size = stage.device.sizes.block_size
    capacity = cache_blocks(sequences, block_size, placement.cache_tokens)
    if tools and tools.environments:  # Observations are yet to lengthen the prompts.
        capacity = max(capacity, sum(blocks_needed(longest, params.max_new_tokens, block_size)))
    engine = Engine(
        stage,
        params,
        graphs,
        capacity=capacity,
        max_prompt_tokens=longest,
        chunk_tokens=placement.micro_batch_tokens,
        stop=stop,
        recorder=recorder,
        parks=tools is not None,
    )
    for left in tools.run(engine, sequences) if tools else _rounds(engine, sequences):
        done = [s for s in left if s.ended or len(s.tokens) == params.max_new_tokens]
        if done and on_finished:
            on_finished(done)
    engine.close()
    if recorder and sequences and stage.mesh.tp_rank == 0:
        recorder.finish(placement.micro_batch_tokens)
    return engine.scheduler.preemptions


def _rounds(engine: Engine, sequences: list[Sequence]) -> Iterable[list[Sequence]]:
    for each in sequences:
        engine.add(each)
    return iter(engine.step, None)
