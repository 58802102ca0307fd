"""Seeded inputs for each operation, and how far two implementations differ on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.devices.device import Device
from runtime.distributed.group import Group
from runtime.kernels.dispatch import TokenDispatch, dispatch
from runtime.kernels.rope import CacheWrite, QKNorm
from runtime.kernels.sampling_params import SamplingParams
from runtime.kernels.table import Kernels, load
from runtime.model.grouped_linear import GroupedLinear
from runtime.model.pack import pack
from runtime.model.rope import rotation
from search.plan.kernels import EXPERT_OPERATIONS, TWIN
from search.plan.model.experts import Experts
from search.plan.model.spec import ModelSpec

# The largest error that passes, as a share of a result's largest value. Integers must be equal.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 3e-2}
_SAMPLINGS = (
    SamplingParams(max_new_tokens=9, temperature=0.0),
    SamplingParams(max_new_tokens=9, temperature=0.7, logprob_temperature=0.7),
    SamplingParams(max_new_tokens=9, top_p=0.9),
    SamplingParams(max_new_tokens=9, temperature=1.3, top_k=20, top_p=0.8, min_new_tokens=4),
)
# Grouped matmuls are tried on so many of a rank's experts: all would fill much of its memory.
_GROUPS = 3
# Runs an implementation, forward and backward, and returns all that it computed.
Trial = Callable[[Any], Sequence[Tensor]]


@dataclass(frozen=True, kw_only=True)
class KernelCase:
    """One tp rank's shard of a model, and sizes to try. Each operation has a method of its name."""

    device: Device
    spec: ModelSpec
    layer: int = 0
    tp: int = 1
    tp_rank: int = 0
    tokens: int = 37
    # Of the sequences that decode. The last is long enough to be split.
    contexts: tuple[int, ...] = (1, 50, 300)
    windows: tuple[int | None, ...] = (None, 21)
    # Rows to pack: a prompt's length, and its responses'.
    rows: tuple[tuple[int, tuple[int, ...]], ...] = ((70, (9, 1, 150)), (5, (30,)))
    samplings: tuple[SamplingParams, ...] = _SAMPLINGS
    # Tokens for the grouped matmuls, which have other tiles as their groups grow.
    loads: tuple[int, ...] = (7, 70, 700)

    def uses(self, operation: str) -> bool:
        """Whether the layer has the operation."""
        mlp = self.spec.layers[self.layer].mlp
        return operation not in EXPERT_OPERATIONS or isinstance(mlp, Experts)

    def error(self, operation: str, implementation: Any) -> float:
        """The distance from the twin, in tolerances: an implementation passes with at most 1."""
        trial: Trial = getattr(self, operation)()
        pairs = zip(trial(implementation), trial(load(operation, TWIN)), strict=True)
        return max((_error(*pair) for pair in pairs), default=0.0)

    def norm(self) -> Trial:
        x, residual = self._random(2, self.tokens, self.spec.hidden)
        weight, eps = self._random(self.spec.hidden), self.spec.head.norm.eps
        return lambda norm: [
            *_with_grads(lambda *inputs: norm(*inputs, eps), x, residual, weight),
            *_with_grads(lambda x, weight: norm(x, None, weight, eps), x, weight),
        ]

    def swiglu(self) -> Trial:
        mlp = self.spec.layers[self.layer].mlp
        units = mlp.width if isinstance(mlp, Experts) else len(mlp.own_units(self.tp, self.tp_rank))
        gate_up = self._random(self.tokens, 2 * units) * 2
        return lambda swiglu: _with_grads(lambda x: [swiglu(x)], gate_up)

    def rope(self) -> Trial:
        (heads, kv_heads, size), attention = self._heads, self.spec.layers[self.layer].attention
        qkv = self._random(self.tokens, heads + 2 * kv_heads, size)
        weights = self._random(2, size).unbind() if attention.qk_norm else ()
        slots = self.device.tensor(np.random.default_rng(0).permutation(2 * self.tokens)[::2])
        cos, sin = rotation(attention.rope, size, slots, self.device.dtype)

        def trial(rope: Any) -> list[Tensor]:
            def run(qkv: Tensor, *weights: Tensor, write: CacheWrite | None = None) -> Any:
                norm = QKNorm(weights[0], weights[1], attention.norm.eps) if weights else None
                return rope(qkv, kv_heads, cos, sin, norm, write)

            keys, values = qkv.new_zeros(2, self.tokens, 2, kv_heads, size)
            run(qkv, *weights, write=CacheWrite(keys, values, slots))
            return [keys, values, *_with_grads(run, qkv, *weights)]

        return trial

    def attention(self) -> Trial:
        rows = [(np.zeros(n, int), [np.zeros(m, int) for m in each]) for n, each in self.rows]
        packed, (heads, kv_heads, size) = pack(rows, scores=True), self._heads
        counts = heads, kv_heads, kv_heads
        qkv = self._random(len(packed), sum(counts), size).split(counts, 1)

        def run(attention: Any, window: int | None) -> list[Tensor]:
            attend = attention(packed.segments, self.device)
            return _with_grads(lambda *qkv: [attend(*qkv, window, size**-0.5)], *qkv)

        return lambda attention: [each for n in self.windows for each in run(attention, n)]

    def paged_attention(self) -> Trial:
        (heads, kv_heads, size), count = self._heads, len(self.contexts)
        block_size = self.device.sizes.block_size
        width = max(self.contexts, default=1) // block_size + 1
        blocks = np.random.default_rng(0).permutation(count * width).reshape(count, width)
        table = self.device.tensor(blocks, torch.int32)
        positions = self.device.tensor(self.contexts, torch.int64) - 1
        q = self._random(count, heads + 1, size)[:, 1:] * 2
        keys, values = self._random(2, count * width, block_size, kv_heads, size)
        return lambda paged: [
            paged(table, positions, block_size)(q, keys, values, window, size**-0.5)
            for window in self.windows
        ]

    def logprobs(self) -> Trial:
        width = len(self._vocab)
        logits = self._random(self.tokens, width, dtype=torch.float32) * 4
        # Some targets belong to other tp ranks.
        columns = self.device.tensor(np.linspace(-1, width, self.tokens).astype(np.int64))
        entropies, *gradients = self._random(3, self.tokens, dtype=torch.float32)
        total = (logits / 0.7).logsumexp(1)

        def run(logprobs: Any, grad_entropy: Tensor | None) -> list[Tensor]:
            softmax = logprobs(logits.clone(), columns, 0.7)
            statistics = softmax.statistics(entropy=True, keep=True)
            by_token = total, entropies, gradients[0], grad_entropy
            return [*statistics, softmax.gradient(*by_token, self.device.dtype)]

        return lambda logprobs: run(logprobs, None) + run(logprobs, gradients[1]) if width else []

    def sample(self) -> Trial:
        vocab, count = self._vocab, min(self.tokens, 8)
        logits = self._random(count, len(vocab), dtype=torch.float32) * 4
        logits[::2, -1:] = 20  # An end token that is likely, and that some rows may not sample yet.
        numbers = np.random.default_rng(0).integers(-(2**63), 2**63, count)
        seeds, lengths = self.device.tensor(numbers), self.device.tensor(np.arange(count))
        samplings = [replace(each, end_tokens=(vocab.stop - 1,)) for each in self.samplings]
        tp = _EqualRanks(range(self.tp))
        return lambda sample: [
            each
            for sampling in (samplings if vocab else ())
            for each in sample(logits, seeds, lengths, sampling, vocab, tp)
        ]

    def matmul(self) -> Trial:
        x = self._random(self.tokens, self.spec.hidden)
        weight = self._random(200, self.spec.hidden)
        grad = self._random(self.tokens, len(weight))

        def trial(matmul: Any) -> list[Tensor]:
            total = weight.to(torch.float32, copy=True)
            matmul.accumulate(total, grad.t(), x)
            return [total, matmul.product(x, weight.t())]

        return trial

    def route(self) -> Trial:
        experts, given = self._experts, self._choices(self.tokens, self._experts.count)
        logits = self._random(self.tokens, experts.count, dtype=torch.float32) * 4
        logits[::2].round_()  # Ties.
        given[::3] = -1

        def run(route: Any, given: Tensor | None) -> list[Tensor]:
            settings = experts.top_k, experts.renormalise, given
            weights = _with_grads(lambda x: route(x, *settings)[:1], logits)
            return [route(logits, *settings)[1], *weights]

        return lambda route: run(route, None) + run(route, given)

    def dispatch(self) -> Trial:
        own = self._experts.own_experts(self.tp, self.tp_rank)

        def run(dispatch: Any, tokens: int) -> list[Tensor]:
            chosen = self._choices(tokens, self._experts.count)
            groups, x = dispatch(chosen, own), self._random(tokens, self.spec.hidden)
            y = self._random(len(groups.sources), self.spec.hidden)
            weights = self._random(*chosen.shape, dtype=torch.float32)
            rows, grad_x = _with_grads(lambda x: [groups.gather(x)], x)
            out, grad_y, grad_weights = _with_grads(lambda *yw: [groups.combine(*yw)], y, weights)
            by_row = _unpadded(groups, groups.sources[:, None], rows, grad_y)
            return [groups.offsets, groups.places, *by_row, grad_x, grad_weights, out]

        sizes = self.tokens, max(self.loads)
        return lambda dispatch: [each for tokens in sizes for each in run(dispatch, tokens)]

    def grouped_matmul(self) -> Trial:
        """A rank's experts, as they run in generation and in training."""
        experts = self._experts
        own = range(min(len(experts.own_experts(self.tp, self.tp_rank)), _GROUPS))
        weights = {
            p.role: self._random(len(own), *p.shape[1:]).mul_(p.shape[-1] ** -0.5)
            for p in experts.params
            if p.split
        }

        def run(linear: GroupedLinear, gathers: bool, tokens: int) -> list[Tensor]:
            groups = dispatch(self._choices(tokens, min(experts.count, _GROUPS + 1)), own)
            rows, (_, outputs, inputs) = len(groups.sources), linear.weight.shape
            x = self._random(tokens if gathers else rows, inputs)
            y = [linear.multiply(x, groups, gathers=gathers)]
            if gathers:  # The first layer, into which generation fuses SwiGLU.
                y.append(linear.multiply(x, groups, gathers=True, gated=True))
            trains = x if linear.trained.grad is not None else None
            grad_x = linear.backward(trains, self._random(rows, outputs), groups, gathers)
            return [*_unpadded(groups, *y), *([grad_x] if gathers else _unpadded(groups, grad_x))]

        def trial(matmul: Any) -> list[Tensor]:
            trained = [weights[p.role] for p in experts.params if p.split and p.trainable]
            for each in trained:
                each.grad_dtype = torch.float32
                each.grad = torch.zeros_like(each, dtype=torch.float32)
            kernels, results = replace(Kernels.of(), grouped_matmul=matmul), []
            for role in ("gate_up", "down"):
                linear = GroupedLinear.of(weights, role, experts.lora, kernels)
                results += [y for n in self.loads for y in run(linear, role == "gate_up", n)]
            return results + [each.grad for each in trained if each.grad is not None]

        return trial

    @property
    def _experts(self) -> Experts:
        mlp = self.spec.layers[self.layer].mlp
        assert isinstance(mlp, Experts)
        return mlp

    def _choices(self, tokens: int, among: int) -> Tensor:
        """Each token's experts, [tokens, top_k]. Later experts are chosen less often."""
        costs = np.random.default_rng(0).random((tokens, among)) * np.arange(1, among + 1)
        return self.device.tensor(costs.argsort()[:, : self._experts.top_k], torch.int32)

    @property
    def _heads(self) -> tuple[int, int, int]:
        """This rank's query heads, its KV heads, and their size."""
        each, rank = self.spec.layers[self.layer].attention, (self.tp, self.tp_rank)
        return len(each.own_heads(*rank)), len(each.own_kv_heads(*rank)), each.head_dim

    @property
    def _vocab(self) -> range:
        return self.spec.embedding.own_tokens(self.tp, self.tp_rank)

    def _random(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        return _normal(size, dtype or self.device.dtype, self.device.place)


class _EqualRanks(Group):
    """A tp group whose ranks all hold what this one does, so that a check needs no traffic."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.mul_(self.size)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.stack([tensor] * self.size)


def _normal(size: Sequence[int], dtype: torch.dtype, place: torch.device, seed: int = 0) -> Tensor:
    if place.type == "meta":
        return torch.empty(size, dtype=dtype, device=place)
    generator = torch.Generator(place).manual_seed(sum(size) + seed)
    return torch.randn(size, generator=generator, dtype=dtype, device=place)


def _unpadded(groups: TokenDispatch, *tensors: Tensor) -> list[Tensor]:
    """With zeros in the rows past the last group, which may hold anything."""
    rows = torch.arange(len(groups.sources), device=groups.sources.device)[:, None]
    return [each.where(rows < groups.offsets[-1], 0) for each in tensors]


def _with_grads(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """The outputs, and the inputs' gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        outputs = function(*leaves)
    grads = [_normal(y.shape, y.dtype, y.device, 1 + n) for n, y in enumerate(outputs)]
    return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def _error(found: Tensor, wanted: Tensor) -> float:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return torch.inf
    if not (wanted.is_floating_point() and wanted.numel()):
        return 0.0 if torch.equal(found, wanted) else torch.inf
    allowed = TOLERANCE[wanted.dtype] * wanted.float().abs().max().clamp(min=1e-6)
    return ((found.float() - wanted.float()).abs().max() / allowed).nan_to_num(torch.inf).item()
