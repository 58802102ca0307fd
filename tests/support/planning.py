"""Planning problems, and strategies for shapes and layouts."""

from random import Random

from hypothesis import strategies as st

from benchmarks.planner_problems import problem_of
from conf.compose import compose
from search.costs.datasheet import datasheet
from search.estimate.candidate import Candidate
from search.estimate.prediction import complete_plan
from search.moves import Moves
from search.plan.model.spec import uniform_spec
from search.plan.placement import Layout, Placement
from search.plan.plan import Plan
from search.planner import price
from toolkit.inputs.check import check_inputs, data_lengths
from toolkit.planning import selection


def on_h100(keys="", model="llama-3.2-1b"):
    lengths = "workload.prompt_tokens=256 workload.response_tokens=256"
    return problem_of(f"cluster=h100 models.actor.path={model} {lengths} {keys}")


def at(first_device=0, dp=1, tp=1, pp=1, ep=1, **settings):
    layout = Layout(first_device=first_device, dp=dp, tp=tp, pp=pp, ep=ep)
    return Placement(layout=layout, **settings)


def predict(problem, rest=None, **calls):
    """`rest` places the calls that are not named."""
    plan = Plan(calls={name: calls.get(name, rest or at()) for name in problem.graph.placed})
    priced = price(problem, plan)
    return complete_plan(priced.estimator, priced.estimate).predicted


def priced(keys, plan):
    """As a launch prints it, with its memory traced."""
    checked = check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))
    task = checked.config, checked.graph, checked.specs, datasheet(checked.config)
    return selection.price_plan(*task, plan, data_lengths(checked.inputs))


def random_candidates(space, count):
    graph, moves = space.problem.graph, Moves(space, Random(0))
    candidate = Candidate.plain(graph, [Layout()] * len(graph.placed))
    return [candidate := moves.propose(candidate) for _ in range(count)]


@st.composite
def specs(draw):
    kv_heads, scores = draw(st.sampled_from([2, 3, 4, 8])), draw(st.booleans())
    return uniform_spec(
        layers=draw(st.integers(4, 9)),
        hidden=128,
        mlp=draw(st.integers(300, 400)),
        heads=kv_heads * 4,
        kv_heads=kv_heads,
        head_dim=8,
        vocab=draw(st.integers(2000, 3000)),
        scores=scores,
        tied=not scores and draw(st.booleans()),
        qkv_bias=draw(st.booleans()),
    )


@st.composite
def layouts(draw, devices=12, tps=(1, 2, 3, 4)):
    tp = draw(st.sampled_from(tps))
    pp = draw(st.integers(1, min(4, devices // tp)))
    dp = draw(st.integers(1, devices // tp // pp))
    first = draw(st.integers(0, devices - dp * tp * pp))
    return Layout(first_device=first, dp=dp, tp=tp, pp=pp)
