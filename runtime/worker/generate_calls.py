"""Generate calls. Each runs one round: a dp replica's share of the answers of one or more steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from runtime.checkpoint.answers import Answers
from runtime.data.rows import Rows
from runtime.data.text import TOKENIZER
from runtime.distributed.mesh import Mesh
from runtime.generation import sequence
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.engine import generate
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from runtime.transport.requests import Reply, Request, RolloutId
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.rollout_store import RolloutStore
from search.plan.graph import EXPERTS, GENERATED, Call
from search.plan.placement import Placement


@dataclass(kw_only=True)
class GenerateCalls:
    """Hands the engine its sequences, new or begun, and stores them when the round has ended."""

    rollouts: RolloutStore
    placements: Mapping[str, Placement]
    seed: int
    sampling: SamplingParams
    eval_sampling: SamplingParams
    # `HeldOut.noise`.
    eval_noise: Callable[[int, int, int], tuple[int, int]]
    # For benchmarks: the lengths among which each answer's seed picks. Empty leaves them free.
    forced_lengths: Sequence[int]
    stop: Sequence[str] = ()
    # Gets the tokens, by sample, of a share's answers that have just finished for good. It is
    # called between rounds on the rank that keeps results, so it must return at once.
    on_finished: Callable[[Call, BatchLoader, dict[int, np.ndarray]], None] | None = None
    _cuda_graphs: dict[str, CudaGraphs] = field(default_factory=dict)
    # By the data's folder: its longest prompt, and the stop strings in its tokens.
    _of_data: dict[Path, tuple[int, StopStrings | None]] = field(default_factory=dict)

    def perform(
        self, stage: Stage, call: Call, request: Request, shares: Sequence[BatchLoader]
    ) -> Reply:
        """`shares` has a loader for each step, the oldest first. There may be none."""
        by_step = {share.request.step: self._sequences(stage.mesh, share) for share in shares}
        sequences = [each for own in by_step.values() for each in own]
        sampling = self._sampling(call, request, stage.spec.vocab)
        graphs = self._cuda_graphs.setdefault(call.name, CudaGraphs(stage.mesh))
        share_of = {each: share for share in shares for each in by_step[share.request.step]}
        longest, stop = self._read_data(shares[0].folder) if shares else (0, None)
        preemptions = generate(
            stage,
            sequences,
            sampling,
            self.placements[call.name],
            graphs,
            partial(self._report, share_of) if stage.mesh.keeps_results else None,
            stop=stop,
            max_prompt_tokens=longest,
            records=call.records,
        )
        if not stage.mesh.keeps_results:
            return Reply()
        advances = [
            self.rollouts.put(RolloutId(step, call.name), _answers(own, records=call.records))
            for step, own in by_step.items()
        ]
        return Reply(advances=advances, totals={"preemptions": preemptions})

    def _read_data(self, folder: Path) -> tuple[int, StopStrings | None]:
        if folder not in self._of_data:
            stop = None
            if self.stop:
                stop = StopStrings(self.stop, Tokenizer.from_file(str(folder / TOKENIZER)))
            self._of_data[folder] = int(Rows(folder).prompt_lengths.max()), stop
        return self._of_data[folder]

    def _report(
        self, share_of: Mapping[sequence.Sequence, BatchLoader], finished: list[sequence.Sequence]
    ) -> None:
        if not self.on_finished:
            return
        for share in dict.fromkeys(share_of[each] for each in finished):
            own = [each for each in finished if share_of[each] is share]
            self.on_finished(share.call, share, _answers(own)["tokens"])

    def _sequences(self, mesh: Mesh, share: BatchLoader) -> list[sequence.Sequence]:
        call, request, forced = share.call, share.request, self.forced_lengths
        sequences = []
        for sample in share.sample_ids:
            row = sample // call.samples_per_row
            step, number = request.step, sample
            if request.evaluating:
                step, number = self.eval_noise(step, sample, call.samples_per_row)
            seed = sequence.sequence_seed(self.seed, step, call.name, number)
            sequences.append(
                sequence.Sequence(
                    sample=sample,
                    row=(request.step, row),
                    prompt=share.prompt(row),
                    seed=seed,
                    max_tokens=request.max_tokens,
                    forced_length=forced[seed % len(forced)] if forced else None,
                )
            )
        if call.name in request.holders:
            holders = dict(zip(share.sample_ids, request.holders[call.name], strict=True))
            key, readers = RolloutId(request.step, call.name), mesh.layout.replica(mesh.dp_rank)
            begun = self.rollouts.fetch(key, holders, readers, GENERATED)
            for each in sequences:
                each.tokens = begun["tokens"][each.sample].tolist()
                each.logprobs = begun["logprobs"][each.sample].tolist()
            if call.records and mesh.keeps_results:
                records = self.rollouts.fetch(key, holders, [mesh.network.rank], [EXPERTS])
                for each in sequences:
                    each.experts = records[EXPERTS][each.sample]
        return sequences

    def _sampling(self, call: Call, request: Request, vocab: int) -> SamplingParams:
        sampling = self.eval_sampling if request.evaluating else self.sampling
        return replace(
            sampling,
            temperature=0.0 if call.greedy else sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < vocab else 0,
        )


def _answers(sequences: Sequence[sequence.Sequence], *, records: bool = False) -> Answers:
    experts = {EXPERTS: {each.sample: each.experts for each in sequences}} if records else {}
    return experts | {
        "tokens": {each.sample: np.array(each.tokens, np.int32) for each in sequences},
        "logprobs": {each.sample: np.array(each.logprobs, np.float32) for each in sequences},
        "ended": {each.sample: np.array([each.ended]) for each in sequences},
    }
