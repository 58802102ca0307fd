"""Generated answers in a rank's sample store, whole or begun."""

from collections.abc import Iterable, Sequence

from runtime.checkpoint.answers import Answers
from runtime.transport.requests import Advance, RolloutId
from runtime.worker.sample_store import SampleStore
from search.plan.graph import EXPERTS, GENERATED, Graph


class RolloutStore:
    """Keeps all outputs of a generate call, since the next round needs those that no key names."""

    def __init__(self, graph: Graph, store: SampleStore) -> None:
        self._graph, self._store = graph, store

    def put(self, key: RolloutId, answers: Answers) -> Advance:
        """Stores the answers, also under the call's keys. Returns what the master must know."""
        names = self._graph.calls[key.call].writes | _own_keys(key.call, answers)
        # An evaluation may record no experts.
        self._store.put(key.step, {n: answers[out] for n, out in names.items() if out in answers})
        return Advance(
            *key,
            samples=list(answers["tokens"]),
            lengths=[len(each) for each in answers["tokens"].values()],
            ended=[int(each[0]) for each in answers["ended"].values()],
        )

    def fetch(
        self,
        key: RolloutId,
        holders: dict[int, int],
        readers: Sequence[int],
        outputs: Sequence[str] = (),
    ) -> Answers:
        """The samples in `holders`, from those ranks. All `readers` must ask for the same.

        By default it gives all of the call's outputs.
        """
        recorded = [EXPERTS] if self._graph.calls[key.call].records else []
        names = _own_keys(key.call, outputs or [*GENERATED, *recorded])
        found = self._store.fetch(key.step, key.call, dict.fromkeys(names, holders), readers)
        return {output: found[name] for name, output in names.items()}


def _own_keys(call: str, outputs: Iterable[str]) -> dict[str, str]:
    return {f"{call}/{output}": output for output in outputs}
