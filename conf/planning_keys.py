"""What to plan for, and how hard to search."""

from dataclasses import dataclass

from conf.keys import key


@dataclass(frozen=True, kw_only=True)
class Search:
    seconds: float = key(60.0, "The most CPU time that the search may use.", above=0)


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int | None = key(None, "The prompt length to plan for.", least=1)
    response_tokens: int | None = key(None, "The response length to plan for.", least=1)
