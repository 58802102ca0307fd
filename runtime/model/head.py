"""The last stage's head: log-probs over a vocabulary that tp splits, or one score a token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.algorithms.batch import Output
from runtime.distributed.group import Group
from runtime.distributed.mesh import Mesh
from runtime.distributed.region import Region
from runtime.kernels.logprobs import Softmax
from runtime.model.linear import Linear
from runtime.model.parameters import Parameters

# Finite, or the entropy would be 0 × inf; with exp 0 at any temperature from 1e-12 to 1e12.
# A power of two is scaled exactly, so it cancels on a tp rank that holds only padding.
_PADDING_LOGIT = -(2.0**50)


class ParallelHead:
    """The final norm and the projection. `hidden` is always [tokens, hidden]."""

    def __init__(self, parameters: Parameters, mesh: Mesh) -> None:
        spec, self._kernels = parameters.spec, mesh.device.kernels
        self._norm, self.weight = map(parameters, spec.head_params)
        self._eps = spec.head.norm.eps
        self.linear = Linear(self.weight, None, Region(Group(range(1))), mesh.device)
        self.tp, self.chunk = mesh.tp, mesh.device.sizes.logit_tokens
        self.vocab = spec.embedding.own_tokens(mesh.layout.tp, mesh.tp_rank)
        # This rank's first column that has no token.
        self._padding = max(0, (spec.head.used_vocab or spec.vocab) - self.vocab.start)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, this rank's vocabulary] in fp32, for decoding."""
        return self._project(self._normed(hidden))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, entropy: bool
    ) -> Output:
        normed, columns = self._normed(hidden), targets - self.vocab.start
        logprobs, entropies = _LogProbs.apply(normed, columns, self, temperature, entropy)
        return Output(logprobs=logprobs, entropy=entropies if entropy else None)

    def scores(self, hidden: Tensor, lengths: Tensor) -> Output:
        """From [tokens + samples, hidden] to `values`, [tokens], and `score`, [samples]."""
        numbers = F.linear(self._normed(hidden).float(), self.weight.float())[:, 0]
        tokens = len(hidden) - len(lengths)
        sample_of_token = torch.repeat_interleave(lengths, output_size=tokens)
        before_tokens = torch.arange(tokens, device=hidden.device) + sample_of_token
        return Output(values=numbers[before_tokens], score=numbers[(lengths + 1).cumsum(0) - 1])

    def softmax(self, normed: Tensor, columns: Tensor, temperature: float) -> Softmax:
        return self._kernels.logprobs(self._project(normed), columns, temperature)

    def _normed(self, hidden: Tensor) -> Tensor:
        return self._kernels.norm(hidden, None, self._norm, self._eps)[0]

    def _project(self, normed: Tensor) -> Tensor:
        if normed.dtype == torch.float32:
            logits = self.linear.multiply(normed)
        else:
            logits = self._kernels.matmul.product(normed, self.weight.t())
        if self._padding < len(self.vocab):
            logits[:, self._padding :].fill_(_PADDING_LOGIT)
        return logits


class _LogProbs(torch.autograd.Function):
    """Vocab-parallel cross-entropy, in chunks of tokens so that few logits exist at once.

    For the backward pass, a single chunk is kept; several are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        columns: Tensor,
        head: ParallelHead,
        temperature: float,
        entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        # `Softmax.statistics` of this rank, [4, tokens], as they are if it holds no token.
        local = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        local[0] = torch.finfo(torch.float32).min
        keep = ctx.needs_input_grad[0] and len(hidden) <= head.chunk
        ctx.kept = None
        for chunk in _chunks(head, len(hidden)):
            softmax = head.softmax(hidden[chunk], columns[chunk], temperature)
            local[:, chunk] = softmax.statistics(entropy=entropy, keep=keep)
            ctx.kept = softmax if keep else None
            del softmax
        max_logit, sum_exp, sum_exp_logit, target = head.tp.all_gather(local).unbind(1)
        total = (max_logit + sum_exp.log()).logsumexp(0)
        shift = (max_logit - total).clamp(min=-1e4)
        entropies = -(shift.exp() * (sum_exp_logit + sum_exp * shift)).sum(0)
        ctx.save_for_backward(hidden, columns, total, entropies)
        ctx.head, ctx.temperature = head, temperature
        ctx.set_materialize_grads(False)
        return target.sum(0) - total, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, columns, total, entropies = ctx.saved_tensors
        head = ctx.head
        grad_logprob, grad_entropy = (g if g is None else g / ctx.temperature for g in gradients)
        grad_logprob = torch.zeros_like(total) if grad_logprob is None else grad_logprob
        grad_hidden = torch.zeros_like(hidden)
        for chunk in _chunks(head, len(hidden)):
            softmax = ctx.kept or head.softmax(hidden[chunk], columns[chunk], ctx.temperature)
            by_token = (total, entropies, grad_logprob, grad_entropy)
            grad = softmax.gradient(*(t if t is None else t[chunk] for t in by_token), hidden.dtype)
            ctx.kept = softmax = None
            grad_hidden[chunk] = head.linear.backward(hidden[chunk], grad)
            del grad
        return head.tp.all_reduce(grad_hidden), None, None, None, None


def _chunks(head: ParallelHead, tokens: int) -> list[slice]:
    starts = range(0, tokens if head.vocab else 0, head.chunk)
    return [slice(start, start + head.chunk) for start in starts]
