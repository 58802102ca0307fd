"""The mixture-of-experts sublayer: a router, and gated MLPs of which each token takes a few."""

from collections.abc import Iterator
from dataclasses import dataclass

from search.plan.model.param import EvenRows, Param, Stored, StoredForm
from search.plan.model.sublayers import Sublayer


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
        active = 3 * self.width * self.top_k * len(self.own_experts(tp, tp_rank)) // self.count
        return 2 * self.hidden * (1 + self.count + active)

    def _branch_params(self) -> Iterator[Param]:
        # A tp rank's gradient comes through the gate values of its own experts alone.
        yield Param(
            name="mlp.gate.weight",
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
