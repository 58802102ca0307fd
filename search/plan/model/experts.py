"""The mixture-of-experts sublayer: a router, and gated MLPs of which each token takes a few."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from search.plan.model.lora import Adapters, Lora
from search.plan.model.param import EvenRows, Param, Stored, StoredForm
from search.plan.model.sublayers import Sublayer

# The modules that can have an adapter.
ROUTER, GATE_UP, DOWN = "mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """Dropless top-k routing over `count` SwiGLUs.

    Whole experts are dealt over tp, and a tp rank's again over ep. A rank may be left with none.
    Each tp rank sums its own experts' outputs, and the usual all-reduce sums the ranks'.
    """

    count: int
    top_k: int
    # Of one expert.
    width: int
    # Whether a token's gate values are divided by their sum.
    renormalise: bool = True
    # What transformers' files call the sublayer, and an expert's gate, up and down projections.
    # Parameters have the names of the loaded model, which are the same in all families.
    module: str = "mlp"
    stored_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def max_tp(self) -> int:
        """Ranks without an expert still attend, so experts set no limit of their own."""
        return self.count * self.width

    def own_experts(self, tp: int = 1, tp_rank: int = 0, ep: int = 1, ep_rank: int = 0) -> range:
        return self.param("down").own_rows(tp=(tp, tp_rank), ep=(ep, ep_rank))

    def param(self, role: str) -> Param:
        return next(param for param in self.params if param.role == role)

    def flops(self, tp: int = 1, tp_rank: int = 0) -> int:
        """Under an even load. ep moves this work between ranks, and does not change it."""
        each = sum(prod(param.shape[1:]) for param in self.params if param.split)
        shared = sum(prod(param.shape) for param in self.params if not param.split)
        return 2 * (shared + each * self.top_k * len(self.own_experts(tp, tp_rank)) // self.count)

    @cached_property
    def projections(self) -> dict[str, Param]:
        weights = self._branch_params()
        return {p.name.removesuffix(".weight"): replace(p, trainable=False) for p in weights}

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.projections, *self.unfused_targets)))

    def adapters(self, lora: Lora, named: Collection[str]) -> Adapters:
        """As in PEFT, naming the gate and up projections gives their fused weight one adapter."""
        gate, up, down = (each in named for each in self.unfused_targets)
        if gate != up:
            both = " and ".join(self.stored_names[:2])
            raise ValueError(f"the experts' {both} are one weight, so name both or neither.")
        adapters = super().adapters(lora, {*named, *[GATE_UP] * gate, *[DOWN] * down})
        return adapters._replace(doubled=(GATE_UP,) * gate)

    @property
    def unfused_targets(self) -> tuple[str, ...]:
        """The names of the experts' gate, up and down projections."""
        return tuple(f"mlp.experts.{name}" for name in self.stored_names)

    def _adapter_params(self, module: str) -> Iterator[Param]:
        """A is [rank, inputs] and B is [outputs, rank], of the router or of each expert."""
        assert self.lora
        weight, rank = self.projections[module], self.lora.rank_of(module)
        *experts, outputs, inputs = weight.shape
        for matrix, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            ending = f"lora_{matrix}.weight"
            forms = (tuple(f"{n}.{ending}" for n in form) for form in self._adapter_forms(module))
            yield replace(
                weight,
                name=f"{module}.{ending}",
                role=f"{weight.role}_lora_{matrix.lower()}",
                shape=(*experts, *shape),
                trainable=True,
                adapts=weight.name,
                init="kaiming" if matrix == "A" else "zeros",
                stored_as=Stored(forms=tuple(forms)),
            )

    def _adapter_forms(self, module: str) -> Iterator[StoredForm]:
        """The modules under which PEFT stores an adapter: today, and before experts were fused."""
        assert self.lora
        gate, up, down = (f"{self.module}.experts.{{}}.{name}" for name in self.stored_names)
        if module == ROUTER:
            yield from ((ROUTER,), (f"{self.module}.gate",))
        elif module == DOWN:
            yield from (("mlp.experts",), (down,))
        else:
            # PEFT wraps the experts once for each of their weights, and this one's is the inner.
            yield ("mlp.experts" + ".base_layer" * (DOWN in self.lora.modules),)
            if self.lora.doubled:
                yield gate, up

    def _branch_params(self) -> Iterator[Param]:
        # A tp rank's gradient comes through the gate values of its own experts alone.
        yield Param(
            name=f"{ROUTER}.weight",
            role="router",
            shape=(self.count, self.hidden),
            partial_over=("tp",),
            decay=True,
            stored_as=self._stored_as(("gate.weight",)),
        )
        gate, up, down = (f"experts.{{}}.{name}.weight" for name in self.stored_names)
        apart = {"gate_up": (gate, up), "down": (down,)}
        shapes = {"gate_up": (2 * self.width, self.hidden), "down": (self.hidden, self.width)}
        for role, shape in shapes.items():
            yield Param(
                name=f"mlp.experts.{role}_proj",
                role=role,
                shape=(self.count, *shape),
                split={"tp": EvenRows(), "ep": EvenRows()},
                decay=True,
                stored_as=self._stored_as(apart[role], (f"experts.{role}_proj",)),
            )

    def _stored_as(self, *forms: StoredForm) -> Stored:
        """transformers reads each form under the files' name for the sublayer, and under `mlp`."""
        modules = dict.fromkeys((self.module, "mlp"))
        named = (tuple(f"{module}.{n}" for n in form) for form in forms for module in modules)
        return Stored(forms=tuple(named))
