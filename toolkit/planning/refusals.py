"""What a user is told when a job or a plan does not fit."""

from conf.errors import InputError
from conf.schema import Config
from search import advice
from search.estimate.problem import Problem
from search.plan.graph import Graph
from search.planner import Priced
from toolkit.planning.chosen_plan import refused_lengths


class NoFit(InputError):
    """The job needs more memory, or more devices, than the cluster has."""


def nothing_fits(nearest: Priced, fits: advice.Fits) -> NoFit:
    problem = nearest.estimator.problem
    return NoFit(
        f"No plan fits in the memory of {problem.devices} × {problem.profile.hardware}. In the one "
        f"that comes nearest, {advice.too_large(nearest)}. "
        + advice.remedies(problem, fits, nearest)
        + "".join(f" {sentence}" for sentence in refused_lengths(problem))
    )


def hosts_too_small(nearest: Priced) -> NoFit:
    """For GPUs of unknown memory, on which nothing can be said to fit."""
    return NoFit(
        f"No plan fits. In the one that comes nearest, {advice.too_large(nearest)}. Use nodes "
        "with more memory, more nodes, or LoRA. To be told what would fit, name the GPUs by "
        "cluster.hardware or cluster.device_memory_gb."
    )


def plan_too_large(origin: str, priced: Priced, fits: advice.Fits) -> NoFit:
    return NoFit(
        f"The plan ({origin}) does not fit in memory: {advice.too_large(priced)}. "
        + _way_out(priced.estimator.problem, fits)
    )


def no_baseline(problem: Problem, fits: advice.Fits) -> NoFit:
    return NoFit(f"plan={problem.config.plan} does not fit in memory. {_way_out(problem, fits)}")


def check_split(config: Config, graph: Graph) -> None:
    if config.plan == "split" and config.cluster.devices < len(graph.models):
        raise NoFit(
            f"plan=split gives each model devices of its own: {', '.join(graph.models)} need "
            f"{len(graph.models)}, and the cluster has {config.cluster.devices}. Add devices, or "
            "use plan=search."
        )


def _way_out(problem: Problem, fits: advice.Fits) -> str:
    if fits(problem):
        return "plan=search finds one that does."
    return f"No other plan does either. {advice.remedies(problem, fits)}"
