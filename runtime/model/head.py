"""The last stage's head: log-probs over a vocabulary that tp splits, or one score a token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.algorithms.batch import Output
from runtime.model.embedding import locate_tokens
from runtime.model.linear import Linear, accumulate_weight_gradient
from runtime.model.parameters import Parameters
from runtime.model.pointwise import pointwise
from runtime.network import Group, Mesh
from search.plan.shards import EMBEDDING, FINAL_NORM, LM_HEAD, SCORE_HEAD, share


class Head:
    def __init__(self, parameters: Parameters, mesh: Mesh) -> None:
        self._shape, self._ops = parameters.shape, pointwise(compiled=mesh.device.compiles)
        self._norm = parameters(FINAL_NORM)
        name = SCORE_HEAD if self._shape.scores else EMBEDDING if self._shape.tied else LM_HEAD
        self.weight = parameters(name)
        self._linear = Linear(self.weight, None, Group(range(1)), mesh.device)
        self.tp, self.chunk = mesh.tp, mesh.device.sizes.logit_tokens
        self.vocab = share(self._shape, mesh.layout.tp, mesh.part).vocab

    def logits(self, hidden: Tensor) -> Tensor:
        """This part's, for decoding."""
        return self._linear(self._normed(hidden))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropy: bool
    ) -> Output:
        normed = self._normed(hidden)
        logprobs, entropies = _LogProbs.apply(normed, targets, self, temperature, entropy)
        return Output(logprobs=logprobs, entropy=entropies if entropy else None)

    def scores(self, hidden: Tensor, lengths: Tensor) -> Output:
        """`hidden` has a row before each token of an answer, and one more at its end."""
        numbers = F.linear(self._normed(hidden).float(), self.weight.float())[:, 0]
        tokens = len(hidden) - len(lengths)
        answers_before = torch.repeat_interleave(lengths, output_size=tokens)
        before_tokens = torch.arange(tokens, device=hidden.device) + answers_before
        return Output(values=numbers[before_tokens], score=numbers[(lengths + 1).cumsum(0) - 1])

    def _normed(self, hidden: Tensor) -> Tensor:
        return self._ops.norm(hidden, self._norm, self._shape.norm_eps)


class _LogProbs(torch.autograd.Function):
    """Logits exist for one chunk at a time. A single chunk is kept; several are computed again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: Head, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        # By token: the largest logit; below it, the mass and the mass times depth; the target's.
        local = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        local[0] = torch.finfo(torch.float32).min
        keeps = ctx.needs_input_grad[0] and len(hidden) <= head.chunk
        ctx.logits = None
        for chunk in _chunks(head, len(hidden)):
            logits = _logits(head, hidden[chunk], temperature)
            columns, held = locate_tokens(targets[chunk], head.vocab)
            local[3, chunk] = logits.gather(1, columns[:, None])[:, 0] * held
            local[0, chunk] = logits.amax(1)
            logits -= local[0, chunk, None]
            mass = logits.exp() if entropy or keeps else logits.exp_()
            local[1, chunk] = mass.sum(1)
            if entropy:
                local[2, chunk] = mass.mul_(logits).sum(1)
            ctx.logits = logits if keeps else None
            del logits, mass
        top, mass, depth, target = head.tp.all_gather(local).unbind(1)
        total = (top + mass.log()).logsumexp(0)
        below = (top - total).clamp(min=-1e4)
        entropies = -(below.exp() * (depth + mass * below)).sum(0)
        ctx.save_for_backward(hidden, targets, local[0], total, entropies)
        ctx.head, ctx.temperature = head, temperature
        ctx.set_materialize_grads(False)
        return target.sum(0) - total, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, top, total, entropies = ctx.saved_tensors
        head = ctx.head
        by_logprob, by_entropy = (g if g is None else g / ctx.temperature for g in gradients)
        by_logprob = torch.zeros_like(total) if by_logprob is None else by_logprob
        by_hidden = torch.zeros_like(hidden)
        for chunk in _chunks(head, len(hidden)):
            if ctx.logits is None:
                logs = _logits(head, hidden[chunk], ctx.temperature).sub_(total[chunk, None])
            else:
                logs, ctx.logits = ctx.logits.sub_((total - top)[:, None]), None
            if by_entropy is None:
                by_logit = logs.exp_().mul_(-by_logprob[chunk, None])
            else:
                by_logit = logs.exp()
                logs.add_(entropies[chunk, None]).mul_(-by_entropy[chunk, None])
                by_logit *= logs.sub_(by_logprob[chunk, None])
            columns, held = locate_tokens(targets[chunk], head.vocab)
            by_logit.scatter_add_(1, columns[:, None], (by_logprob[chunk] * held)[:, None])
            by_logit = by_logit.to(hidden.dtype)
            by_hidden[chunk] = by_logit @ head.weight
            accumulate_weight_gradient(head.weight, hidden[chunk], by_logit)
            del logs, by_logit
        return head.tp.all_reduce(by_hidden), None, None, None, None


def _chunks(head: Head, tokens: int) -> list[slice]:
    starts = range(0, tokens if head.vocab else 0, head.chunk)
    return [slice(start, start + head.chunk) for start in starts]


def _logits(head: Head, hidden: Tensor, temperature: float) -> Tensor:
    logits = F.linear(hidden, head.weight).float()
    return logits if temperature == 1 else logits.div_(temperature)
