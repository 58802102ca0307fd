"""What to plan for, and how hard to search."""

from dataclasses import dataclass

from conf.keys import key


@dataclass(frozen=True, kw_only=True)
class Search:
    seconds: float = key(50.0, "The most CPU time that the search may use.", above=0)
    proposals: int | None = key(
        None, "The most plans to propose. Unset: by the size of the problem.", least=1
    )
    early_stop: bool = key(True, "Stop once the best plan has long stayed the same.")
    learn: bool = key(
        True, "With `profile=auto`, correct times and lengths by the same job's last run."
    )


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int | None = key(
        None, "The prompt length to plan for. Unset: the data's lengths.", least=1
    )
    response_tokens: int | None = key(
        None,
        "The mean response length to plan for. Unset: the data's, the last run's, or the longest.",
        least=1,
    )
    response_spread: float = key(
        0.0, "The responses' standard deviation, as a share of that mean.", least=0, most=10
    )
    reward_seconds: float | None = key(
        None, "What the reward functions add for each sample. Unset: the last run's.", least=0
    )
