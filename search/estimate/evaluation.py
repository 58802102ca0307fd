"""The time of one evaluation: its batches run in turn, on the layouts of the training plan."""

from dataclasses import replace

from search.estimate.calls import Prices
from search.estimate.estimator import Estimate, Estimator
from search.estimate.problem import Problem, WithHeldOut
from search.estimate.resident_memory import ResidentMemory
from search.plan.graph import Kind
from search.plan.graph_config import held_out_graph
from search.plan.held_out import HeldOutBatching
from search.plan.schedule import Verb


def held_out_rows(problem: Problem) -> int | None:
    """None if the planner has not read them, and no key limits them."""
    if isinstance(problem.data, WithHeldOut):
        return len(problem.data.held_out.prompt_lengths)
    return problem.config.eval.max_rows if problem.config.eval.path else 0


def evaluation_seconds(estimator: Estimator, estimate: Estimate) -> float:
    """Rows that are not known are priced as one batch."""
    problem = estimator.problem
    batching, rows = HeldOutBatching.of(problem.config, problem.graph), held_out_rows(problem)
    full, rest = (1, 0) if rows is None else divmod(rows * batching.repeats, batching.rows)
    batches = ((full, batching.rows), (bool(rest), rest))
    return sum(
        count * _batch_seconds(estimator, estimate, size) for count, size in batches if count
    )


def _batch_seconds(estimator: Estimator, estimate: Estimate, rows: int) -> float:
    """Its actions one after another: only a reward's parts could overlap."""
    problem = _one_batch(estimator.problem, rows)
    graph, timing = problem.graph, estimate.timing
    prices = Prices(problem, ResidentMemory(problem), estimator.settings(estimate))
    layouts = dict(zip(estimator.graph.placed, estimate.candidate.layouts, strict=True))
    seconds = {n: float(prices.call(n, layouts[n]).options.seconds.min()) for n in graph.placed}
    for name, call in graph.calls.items():
        if call.on_host:
            scores = call.kind is Kind.REWARD_FUNCTIONS
            seconds[name] = prices.scoring(name, seconds) if scores else prices.on_host(call)
    moves = (
        end - start
        for action, start, end in zip(
            estimate.timeline.actions, timing.starts, timing.ends, strict=True
        )
        if action.verb is not Verb.CALL and action.call in graph.calls
    )
    return sum(seconds.values()) + float(sum(moves))


def _one_batch(problem: Problem, rows: int) -> Problem:
    """A job that only evaluates, and whose step is so many rows. A loss is a forward pass."""
    config, graph = problem.config, held_out_graph(problem.graph, problem.config)
    generation, given = config.eval_generation, config.workload.response_tokens
    if given and config.eval.max_new_tokens:
        given = min(given, generation.max_new_tokens)
    config = replace(
        config,
        generation=generation,
        train=replace(config.train, steps=0, batch_size=rows, oversample=1.0),
        workload=replace(config.workload, response_tokens=given),
    )
    calls = {
        name: replace(call, kind=Kind.INFER) if call.kind is Kind.TRAIN else call
        for name, call in graph.calls.items()
    }
    return replace(problem, config=config, graph=replace(graph, calls=calls))
