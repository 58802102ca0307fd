"""Generated answers in a rank's sample store, whole or begun."""

from collections.abc import Iterable, Sequence

from runtime.checkpoint.answers import Answers
from runtime.data.episode import Episode
from runtime.transport.requests import Advance, RolloutId, ToolUse
from runtime.worker.sample_store import SampleStore
from search.plan.graph import EPISODE, PROMPT, SAMPLED, Graph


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
            prompts=[len(each) for each in answers.get(PROMPT, {}).values()],
            tool_use=[_tool_use(answers, sample) for sample in answers.get(EPISODE, ())],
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
        names = _own_keys(key.call, outputs or self._graph.calls[key.call].outputs)
        found = self._store.fetch(key.step, key.call, dict.fromkeys(names, holders), readers)
        return {output: found[name] for name, output in names.items()}


def _tool_use(answers: Answers, sample: int) -> ToolUse:
    episode = Episode.unpack(answers[EPISODE][sample])
    return ToolUse(
        tool_tokens=int((~answers[SAMPLED][sample]).sum()),
        tool_turns=episode.turns,
        tool_calls=episode.calls,
        tool_errors=episode.errors,
        tool_overflow_share=int(episode.overflowed),
        tool_seconds=episode.seconds,
    )


def _own_keys(call: str, outputs: Iterable[str]) -> dict[str, str]:
    return {f"{call}/{output}": output for output in outputs}
