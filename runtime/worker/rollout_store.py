"""Generated answers in a rank's sample store, whole or begun."""

from collections.abc import Sequence

from runtime.checkpoint.answers import Answers
from runtime.transport.requests import Advance, RolloutId
from runtime.worker.sample_store import SampleStore
from search.plan.graph import GENERATED, Graph


class RolloutStore:
    """Keeps all outputs of a generate call, since the next round needs those that no key names."""

    def __init__(self, graph: Graph, store: SampleStore) -> None:
        self._graph, self._store = graph, store

    def put(self, key: RolloutId, answers: Answers) -> Advance:
        """Stores the answers, also under the call's keys. Returns what the master must know."""
        names = self._graph.calls[key.call].writes | _own_keys(key.call)
        self._store.put(key.step, {name: answers[output] for name, output in names.items()})
        return Advance(
            *key,
            samples=list(answers["tokens"]),
            lengths=[len(each) for each in answers["tokens"].values()],
            ended=[int(each[0]) for each in answers["ended"].values()],
        )

    def fetch(self, key: RolloutId, holders: dict[int, int], readers: Sequence[int]) -> Answers:
        """The samples in `holders`, from those ranks. All `readers` must ask for the same."""
        names = _own_keys(key.call)
        found = self._store.fetch(key.step, key.call, dict.fromkeys(names, holders), readers)
        return {output: found[name] for name, output in names.items()}


def _own_keys(call: str) -> dict[str, str]:
    return {f"{call}/{output}": output for output in GENERATED}
