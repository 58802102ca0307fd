"""How an evaluation divides its work, so that no batch is larger than a training step."""

from dataclasses import dataclass

from conf.schema import Config
from search.plan.graph import RESPONSE, Graph, Kind


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldOutBatching:
    """Each held-out row is listed `repeats` times, and each listing gets `group` answers."""

    group: int
    repeats: int
    # The listings in one batch.
    rows: int

    @staticmethod
    def of(config: Config, graph: Graph) -> "HeldOutBatching":
        sampler = graph.calls.get(graph.writers.get(RESPONSE, ""))
        samples = sampler and sampler.kind is Kind.GENERATE and not sampler.greedy
        count = config.eval_generation.samples_per_prompt if samples else 1
        most = config.generation.samples_per_prompt
        group = next(size for size in range(min(most, count), 0, -1) if count % size == 0)
        filtered = any(graph.calls[name].filtered_by for name in graph.evaluated)
        rows = config.train.batch_size if filtered else config.rows_per_step
        return HeldOutBatching(group=group, repeats=count // group, rows=rows)


def pass_sizes(samples: int) -> list[int]:
    """The K of each pass@K: the powers of two below the sample count, and the count."""
    return [*(2**n for n in range((samples - 1).bit_length())), samples]
