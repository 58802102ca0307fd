"""Calls an algorithm's loss, or its inference function, on the model's outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conf.errors import InputError
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.importance import DecoupledLoss
from runtime.model.pack import Pack
from runtime.model.stage import Stage
from runtime.rewards.padding import score_places
from runtime.samples import Results, Samples
from search.plan.batching import Unit, samples_of


@dataclass(frozen=True, kw_only=True)
class LossHead:
    """The end of the last stage: the model's head, and then the algorithm's function."""

    samples: Samples
    results: Results
    # The call's `fn`, such as `runtime.algorithms.grpo.loss`. None passes the model's outputs on.
    fn: Callable[[Batch, Output], Any] | None
    temperature: float = 1.0
    # A reward model's score is read before the pads that a response ends with.
    pad_token: int | None = None
    # For a model that trains on its own samples.
    decoupled: DecoupledLoss | None = None

    def pack(self, stage: Stage, units: Sequence[Unit]) -> Pack:
        """A micro-batch's tokens, as that stage takes them."""
        parts = stage.mesh.region.parts
        return self.samples.pack(samples_of(units), scores=stage.spec.scores, multiple=parts)

    def chunks(
        self, stage: Stage, units: Sequence[Unit], pack: Pack
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Whole samples whose logits fit in memory at once, with their hidden states' indices."""
        indices = stage.device.tensor(pack.outputs)
        if stage.spec.scores:
            yield samples_of(units), indices
            return
        samples: list[int] = []
        start = stop = 0
        for unit in units:
            tokens = sum(self.samples.lengths(unit.samples))
            if samples and stop + tokens - start > stage.device.sizes.logit_tokens:
                yield samples, indices[start:stop]
                samples, start = [], stop
            samples += unit.samples
            stop += tokens
        yield samples, indices[start:stop]

    def apply(self, stage: Stage, samples: list[int], hidden: Tensor) -> Any:
        """Returns `fn(batch, output)` for a chunk's [tokens, hidden], and adds it to `results`."""
        call, batch = self.samples.call, self.samples.batch(samples, stage.device)
        if stage.spec.scores:
            output = stage.head.scores(hidden, batch.lengths)
            if self.pad_token is not None:
                responses = [self.samples.visible(n) for n in samples]
                places = stage.device.tensor(score_places(responses, self.pad_token))
                output.score = torch.cat([output.values, output.score]).index_select(0, places)
        else:
            entropy = self.fn is not None or "entropy" in call.writes.values()
            targets = batch[call.response]
            output = stage.head.logprobs(hidden, targets, self.temperature, entropy=entropy)
        if self.fn and self.decoupled:
            returned = self.decoupled(self.fn, samples, batch, output)
        elif self.fn:
            returned = self.fn(batch, output)
        else:
            returned = {name: getattr(output, name) for name in call.writes.values()}
        self.results.add(samples, self.samples.lengths(samples), returned)
        return returned

    def loss_in(self, returned: Any) -> Mean:
        loss = returned.get("loss")
        if not isinstance(loss, Mean) or not loss.total.requires_grad:
            raise InputError(
                f'{self.samples.call.fn}() must return {{"loss": Mean(…)}}, '
                "computed from the model's output."
            )
        return loss
