"""Records the experts that each token takes, for routing replay.

A sequence's record is [positions, layers of experts, top_k], flattened. It has a position for each
token that was fed: the prompt's, and all of the answer's but the last. A position that leads to a
tool's token is left blank, for the router to decide.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from runtime.generation.chunks import PrefillSpan
from runtime.generation.sequence import Sequence
from runtime.model.stage import Stage
from runtime.model.sublayers import Context
from search.plan.routing_replay import NOT_RECORDED, record_itemsize
from search.plan.shards import stage_layers


class ExpertRecorder:
    """One stage's records, for one call. All tp ranks route alike, so only the first has one.

    The record of an answer's token is that of the step that sampled it. Prefilling it again, after
    a preemption or under newer weights, changes nothing.
    """

    def __init__(self, stage: Stage, sequences: list[Sequence]) -> None:
        self._stage, spec = stage, stage.spec
        assert spec.experts
        self._top_k, self._dtype = spec.experts.top_k, np.dtype(f"i{record_itemsize(spec)}")
        self._layers = [layer for layer in stage.layers if layer in spec.routed]
        # By sequence, the tokens that it had before this call.
        self._begun = {each: len(each.tokens) for each in sequences}
        # A prompt's last token is decoded, so it counts to each answer.
        self._prompts: dict[Hashable, np.ndarray] = {}
        # By sequence: each round's first token, and its choices.
        self._rounds: dict[Sequence, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._chosen: dict[int, Tensor] = {}

    def observing(self, context: Context) -> Context:
        ep = self._stage.mesh.ep

        def observe(layer: int, logits: Tensor, experts: Tensor) -> None:
            # A decode step routes the tokens of the whole ep group.
            self._chosen[layer] = experts.chunk(ep.size)[ep.index] if context.decoding else experts

        return context._replace(observers=(observe,))

    def take(self, tokens: int) -> Tensor:
        """The last pass's choices, [tokens, layers, top_k], on the device. It reads no value."""
        chosen, self._chosen = list(self._chosen.values()), {}
        if not chosen:
            return torch.empty(tokens, 0, self._top_k, device=self._stage.device.place)
        return torch.stack(chosen, 1).to(getattr(torch, self._dtype.name))

    def note_prefill(self, chunk: list[PrefillSpan]) -> None:
        ends = np.cumsum([each.stop - each.start for each in chunk])
        chosen = self.take(int(ends[-1])).cpu().numpy()
        for (sequence, start, stop), part in zip(chunk, np.split(chosen, ends[:-1]), strict=True):
            if not self._begun[sequence]:
                own = self._prompt(sequence)[start:stop]
                # Prefill leaves out the experts of the model's last layer.
                own[:, : part.shape[1]] = part[: len(own)]

    def note_round(self, sequences: list[Sequence], chosen: Tensor) -> None:
        """`chosen` is [sequences, steps, layers, top_k], with any steps after a sequence's end."""
        for sequence, part in zip(sequences, chosen.cpu().numpy(), strict=True):
            self._rounds[sequence].append((len(sequence.tokens), part.astype(self._dtype)))

    def finish(self, max_positions: int) -> None:
        """Gathers all stages' layers on the last one, which adds them to the sequences' records.

        That is left until now, as a send past the next stage would stall the pipeline.
        """
        new = {each.row: self._prompt(each) for each, before in self._begun.items() if not before}
        parts = [*new.values(), *map(self._answer, self._begun)]
        ends = np.cumsum([len(part) for part in parts])
        by_stage = self._gather(np.concatenate(parts), max_positions)
        if not self._stage.mesh.last:
            return
        parts = np.split(np.concatenate(by_stage, 1), ends[:-1])
        prompts = dict(zip(new, parts, strict=False))
        for (each, before), part in zip(self._begun.items(), parts[len(prompts) :], strict=True):
            earlier = each.experts if before else prompts[each.row]
            each.experts = np.concatenate([earlier, part], axis=None)

    def _prompt(self, sequence: Sequence) -> np.ndarray:
        if sequence.row not in self._prompts:
            self._prompts[sequence.row] = self._blank(len(sequence.prompt) - 1)
        return self._prompts[sequence.row]

    def _answer(self, sequence: Sequence) -> np.ndarray:
        """The record of the tokens that it has got in this call."""
        before = self._begun[sequence]
        record = self._blank(len(sequence.tokens) - before)
        for start, part in self._rounds.pop(sequence):
            own = record[start - before :][: len(part)]
            own[:] = part[: len(own)]
        record[~sequence.sampled[before:]] = NOT_RECORDED
        return record

    def _blank(self, positions: int, layers: int | None = None) -> np.ndarray:
        layers = len(self._layers) if layers is None else layers
        return np.full((positions, layers, self._top_k), NOT_RECORDED, self._dtype)

    def _gather(self, own: np.ndarray, max_positions: int) -> list[np.ndarray]:
        """On the last stage, each stage's `own`. They travel as bytes, a piece at a time."""
        mesh, device, spec = self._stage.mesh, self._stage.device, self._stage.spec

        def pieces(record: np.ndarray) -> list[np.ndarray]:
            starts = range(0, len(record) if record.size else 0, max_positions)
            return [record[at : at + max_positions].view(np.uint8) for at in starts]

        if not mesh.last:
            for piece in pieces(own):
                mesh.network.exchange(sends=[(device.tensor(piece), mesh.pipeline[-1])])
            return []
        records = []
        for pp_rank, source in enumerate(mesh.pipeline[:-1]):
            layers = spec.routed.keys() & stage_layers(spec, mesh.layout.pp, pp_rank)
            records.append(self._blank(len(own), len(layers)))
            for piece in pieces(records[-1]):
                buffer = device.empty(*piece.shape, dtype=torch.uint8)
                mesh.network.exchange(receives=[(buffer, source)])
                piece[:] = buffer.cpu().numpy()
        return [*records, own]
