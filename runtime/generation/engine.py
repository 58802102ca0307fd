"""The generation engine of one dp replica: schedule, prefill, decode, postprocess."""

from collections.abc import Callable

import torch

from runtime.distributed.lockstep import largest
from runtime.generation.block_manager import BlockManager, cache_blocks
from runtime.generation.chunks import chunks
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.expert_recorder import ExpertRecorder
from runtime.generation.model_runner import ModelRunner
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Sequence
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from search.plan.placement import Placement


class Engine:
    """Every rank of a replica runs one, and gives it the same sequences at the same steps.

    Its KV cache is computed by one version of the weights, so it lasts for one call. The engines
    of an ep group step together, each with its own sequences or with none.
    """

    def __init__(
        self,
        stage: Stage,
        params: SamplingParams,
        graphs: CudaGraphs,
        *,
        capacity: int,
        max_prompt_tokens: int,
        chunk_tokens: int,
        stop: StopStrings | None = None,
        recorder: ExpertRecorder | None = None,
    ) -> None:
        """`capacity` is the cache's, in blocks. `chunk_tokens` are prefilled at once, at most."""
        self._mesh, self._chunk_tokens = stage.mesh, chunk_tokens
        sizes, pp = stage.device.sizes, stage.mesh.layout.pp
        blocks = BlockManager(capacity, sizes.block_size)
        self.scheduler = Scheduler(blocks, params, sizes, pp, stop)
        self._runner = ModelRunner(
            stage,
            params,
            graphs,
            num_blocks=blocks.num_blocks,
            max_context=max_prompt_tokens - 1 + params.max_new_tokens,
            recorder=recorder,
        )

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. The tokens that it has are prefilled, and keep their log-probs."""
        self.scheduler.add(sequence)

    @torch.no_grad()
    def step(self) -> list[Sequence] | None:
        """Runs one *round* of decode steps, as in vLLM's multi-step scheduling.

        Returns the sequences that have left: ended, or paused at their `max_tokens`. Returns None
        once no replica of the ep group has any to run.
        """
        work, runner = self.scheduler.schedule(), self._runner
        prefills = list(chunks(work.prefills, self._chunk_tokens))
        passes, steps, padded = largest(
            self._mesh, [len(prefills), work.steps, len(work.sequences)]
        )
        if not padded:
            return None
        for chunk in prefills + [[]] * (passes - len(prefills)):
            runner.prefill(chunk)
        runner.kv_cache.copy_blocks(work.copies)
        runner.block_tables.update(work.sequences, work.admitted)
        return self.scheduler.postprocess(*runner.decode(work.sequences, steps, padded))

    def close(self) -> None:
        self._mesh.device.release(self._runner.kv_cache.tensor)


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
    engine = Engine(
        stage,
        params,
        graphs,
        capacity=cache_blocks(sequences, stage.device.sizes.block_size, placement.cache_tokens),
        max_prompt_tokens=longest,
        chunk_tokens=placement.micro_batch_tokens,
        stop=stop,
        recorder=recorder,
    )
    for each in sequences:
        engine.add(each)
    while (left := engine.step()) is not None:
        done = [s for s in left if s.ended or len(s.tokens) == params.max_new_tokens]
        if done and on_finished:
            on_finished(done)
    engine.close()
    if recorder and sequences and stage.mesh.tp_rank == 0:
        recorder.finish(placement.micro_batch_tokens)
    return engine.scheduler.preemptions
