"""The generation engine of one dp replica: schedule, prefill, decode, postprocess."""

import torch

from runtime.distributed.lockstep import largest
from runtime.generation.block_manager import BlockManager
from runtime.generation.chunks import chunks
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.expert_recorder import ExpertRecorder
from runtime.generation.model_runner import ModelRunner
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Sequence
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage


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
        parks: bool = False,
    ) -> None:
        """`capacity` is the cache's, in blocks. `chunk_tokens` are prefilled at once, at most."""
        self._mesh, self._chunk_tokens = stage.mesh, chunk_tokens
        sizes, pp = stage.device.sizes, stage.mesh.layout.pp
        blocks = BlockManager(capacity, sizes.block_size)
        self.scheduler = Scheduler(blocks, params, sizes, pp, stop, parks=parks)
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
