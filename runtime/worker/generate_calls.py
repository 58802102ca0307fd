"""Generate calls. Each runs one round: a dp replica's share of the answers of one or more steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from runtime.checkpoint.answers import Answers
from runtime.data.episode import Episode
from runtime.data.rows import Rows
from runtime.data.text import TOKENIZER
from runtime.distributed.mesh import Mesh
from runtime.generation import sequence
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.generate import generate
from runtime.generation.stop_strings import StopStrings
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from runtime.transport.requests import Reply, Request, RolloutId
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.rollout_store import RolloutStore
from runtime.worker.tool_calls import ToolCalls
from search.plan.graph import EPISODE, EXPERTS, PROMPT, SAMPLED, Call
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
    tools: ToolCalls | None = None
    # Gets a share's answers that have just finished for good, with no experts yet. It is
    # called between rounds on the rank that keeps results, so it must return at once.
    on_finished: Callable[[Call, BatchLoader, Answers], None] | None = None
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
        limit = sampling.max_new_tokens
        if self.tools and self.tools.has_environment:
            longest = self.tools.prompt_room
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
            tools=self.tools.loop(stage.mesh, share_of, limit) if self.tools else None,
        )
        if not stage.mesh.keeps_results:
            return Reply()
        advances = [
            self.rollouts.put(RolloutId(step, call.name), _answers(own, call.outputs))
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
            outputs = ["tokens", *[EPISODE] * bool(self.tools)]
            self.on_finished(share.call, share, _answers(own, outputs))

    def _sequences(self, mesh: Mesh, share: BatchLoader) -> list[sequence.Sequence]:
        call, request, forced = share.call, share.request, self.forced_lengths
        sequences = []
        for sample in share.sample_ids:
            row = sample // call.samples_per_row
            step, number = request.step, sample
            if request.evaluating:
                step, number = self.eval_noise(step, sample, call.samples_per_row)
            seed = sequence.sequence_seed(self.seed, step, call.name, number)
            group = number // call.samples_per_row
            sequences.append(
                sequence.Sequence(
                    sample=sample,
                    row=(request.step, row),
                    prompt=share.prompt(row),
                    seed=seed,
                    reset_seed=sequence.sequence_seed(self.seed, step, "reset", group),
                    max_tokens=request.max_tokens,
                    forced_length=forced[seed % len(forced)] if forced else None,
                )
            )
        if call.name in request.holders:
            holders = dict(zip(share.sample_ids, request.holders[call.name], strict=True))
            key, readers = RolloutId(request.step, call.name), mesh.layout.replica(mesh.dp_rank)
            # All ranks need the tokens. The rest is only added to, where the results are kept.
            outputs = ["tokens", "logprobs", *[SAMPLED] * bool(self.tools)]
            begun = self.rollouts.fetch(key, holders, readers, outputs)
            kept = [each for each in (EXPERTS, EPISODE) if each in call.outputs]
            if kept and mesh.keeps_results:
                begun |= self.rollouts.fetch(key, holders, [mesh.network.rank], kept)
            for each in sequences:
                _restore(each, {output: column[each.sample] for output, column in begun.items()})
        return sequences

    def _sampling(self, call: Call, request: Request, vocab: int) -> SamplingParams:
        sampling = self.eval_sampling if request.evaluating else self.sampling
        return replace(
            sampling,
            temperature=0.0 if call.greedy else sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < vocab else 0,
        )


_OUTPUTS: dict[str, Callable[[sequence.Sequence], np.ndarray]] = {
    "tokens": lambda each: np.array(each.tokens, np.int32),
    "logprobs": lambda each: np.array(each.logprobs, np.float32),
    "ended": lambda each: np.array([each.ended]),
    EXPERTS: lambda each: each.experts,
    SAMPLED: lambda each: each.sampled,
    EPISODE: lambda each: Episode(**each.episode).pack(),
    PROMPT: lambda each: each.prompt.astype(np.int32),
}


def _answers(sequences: Sequence[sequence.Sequence], outputs: Sequence[str]) -> Answers:
    return {name: {each.sample: _OUTPUTS[name](each) for each in sequences} for name in outputs}


def _restore(begun: sequence.Sequence, outputs: Mapping[str, np.ndarray]) -> None:
    begun.tokens, begun.logprobs = outputs["tokens"].tolist(), outputs["logprobs"].tolist()
    begun.experts = outputs.get(EXPERTS, begun.experts)
    if SAMPLED in outputs:
        begun.past_turns = outputs[SAMPLED].tobytes().rstrip(b"\1")
    if EPISODE in outputs:
        begun.episode = vars(Episode.unpack(outputs[EPISODE]))
