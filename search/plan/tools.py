"""Rewires a graph for answers that call tools.

The loop of turns lies inside the generate call, which writes a few more keys. Models read all of an
answer's tokens, but give outputs only for the sampled ones, and every key that has a value a token
has one only for those. So no loss, count, KL or advantage can see a tool's tokens.
"""

from dataclasses import replace

from conf.errors import InputError
from conf.schema import Config
from search.plan.graph import EPISODE, PROMPT, SAMPLED, Call, Graph, HeadKind, Kind

_READ_TEXT = (Kind.RETOKENIZE, Kind.REWARD_FUNCTIONS, Kind.REWARD)


def with_tools(graph: Graph, config: Config) -> Graph:
    generation = config.generation
    if not generation.has_tools:
        return graph
    if generation.environment and graph.staleness.slices > 1:
        raise InputError(
            f"generation.slices={generation.slices} pauses answers from one step to the next, and "
            "no checkpoint can keep the state of generation.environment. Set generation.slices=1; "
            "generation.lag works, as its answers end in the round that begins them."
        )
    calls = dict(graph.calls)
    for sampling in (call for call in graph.calls.values() if call.kind is Kind.GENERATE):
        outputs = (SAMPLED, EPISODE, *[PROMPT] * bool(generation.environment))
        keys = {output: f"{sampling.name}.{output}" for output in outputs}
        writes = sampling.writes | {key: output for output, key in keys.items()}
        calls[sampling.name] = replace(sampling, writes=writes)
        for call in graph.calls.values():
            if call is sampling or call.response != sampling.response or not call.takes_samples:
                continue
            if call.kind in _READ_TEXT:
                calls[call.name] = replace(call, episodes=keys[EPISODE])
            else:
                mask = None if _only_scores(call, graph) else keys[SAMPLED]
                prompts = keys.get(PROMPT) if call.model else None
                calls[call.name] = replace(call, mask=mask, prompts=prompts)
    return replace(graph, calls=calls)


def _only_scores(call: Call, graph: Graph) -> bool:
    """A reward model's score is read at the last token that is no pad, whoever wrote it."""
    is_reward_model = graph.heads.get(call.model or "") is HeadKind.REWARD
    return is_reward_model and not call.fn and set(call.writes.values()) == {"score"}
