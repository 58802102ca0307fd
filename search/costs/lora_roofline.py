"""What LoRA's adapters add to a layer's roofline. Their matmuls are thin, so memory bounds them."""

from collections import defaultdict
from math import hypot, prod
from typing import NamedTuple

from search.costs import constants as const
from search.costs.profile import Profile
from search.plan.model.param import Param
from search.plan.model.spec import Layer


class _Work(NamedTuple):
    """One direction's kernels. And for a token, its FLOPs and the elements that it moves."""

    kernels: float = 0
    flops: float = 0
    moved: float = 0


class AdapterRoofline:
    """A layer's adapters on tp rank 0, which has the most of them.

    Those of experts run within the grouped matmuls, so only their launches count here.
    """

    def __init__(self, profile: Profile, layer: Layer, tp: int) -> None:
        self._profile = profile
        self._forward: list[_Work] = []
        self._backward: list[_Work] = []
        # The adapters' elements, and the most that a token has between an A and its B.
        self.elements = self.ranks = 0
        for sublayer in layer:
            by_role: dict[str, list[Param]] = defaultdict(list)
            for param in (param for param in sublayer.params if param.adapts):
                by_role[param.role].append(param)
            for role, first in by_role.items():
                if sublayer.lora and role.endswith("_lora_a"):
                    self._add(first, by_role[f"{role[:-1]}b"], sublayer.lora.rank, tp)

    def forward(self, tokens: int) -> float:
        return sum(self._seconds(each, tokens) for each in self._forward)

    def backward(self, tokens: int) -> float:
        return sum(self._seconds(each, tokens) for each in self._backward)

    def _add(self, a: list[Param], b: list[Param], rank: int, tp: int) -> None:
        """The adapters of one linear layer, which may fuse several projections."""
        kernels = const.LORA_KERNELS
        if "ep" in a[0].split:
            self._forward.append(_Work(kernels[0]))
            self._backward.append(_Work(kernels[1]))
            return
        in_a, in_b = (
            sum(len(each.own_rows(tp=(tp, 0))) * prod(each.shape[1:]) for each in own)
            for own in (a, b)
        )
        inputs, outputs = in_a / rank / len(a), in_b / rank
        # Projections of one size share B's batched matmul.
        more = len({each.shape for each in b}) - 1
        self._forward.append(_Work(kernels[0] + more, 2 * (in_a + in_b), inputs + 2 * outputs))
        # It computes A x again, and adds to the input's gradient.
        flops, moved = 2 * (3 * in_a + 2 * in_b), 4 * inputs + 2 * outputs
        self._backward.append(_Work(kernels[1] + more + len(b) - 1, flops, moved))
        self.elements, self.ranks = self.elements + in_a + in_b, max(self.ranks, len(a) * rank)

    def _seconds(self, work: _Work, tokens: int) -> float:
        rates, size = self._profile.rates, self._profile.element_bytes
        moving = size * (tokens * work.moved + work.flops / 2) / rates.memory
        launching = work.kernels * rates.kernel_seconds
        return hypot(tokens * work.flops / rates.matmul, moving) + launching
