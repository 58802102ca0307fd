"""Decides which sequences hold pages of the cache. Every rank of a replica decides the same."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from search.plan.sizes import pages_needed

# Rows that only fill up a batch write here.
SCRATCH_PAGE = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Answer:
    sample: int
    row: int
    prompt: np.ndarray
    # Its stream of sampling noise.
    key: int
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False


@dataclass(frozen=True, slots=True)
class Admission:
    # Answers whose prompts must be computed; and then pages to copy, from and to.
    prefill: list[Answer]
    copies: list[tuple[int, int]]


class Pages:
    """An answer reserves all that it may need, so none is ever evicted.

    A row's answers share its prompt's full pages. Each copies the prompt's partial last page.
    """

    def __init__(
        self, answers: Sequence[Answer], new_tokens: int, page_tokens: int, capacity: int | None
    ) -> None:
        """`capacity` is in tokens; None takes all the answers at once."""
        self._new_tokens, self._page_tokens = new_tokens, page_tokens
        self._waiting = deque(answers)
        self.running: list[Answer] = []
        self.widest = max(sum(self._need(answer)) for answer in answers)
        if capacity is None:
            firsts = (next(members) for _, members in groupby(answers, lambda each: each.row))
            usable = sum(self._need(a)[0] for a in firsts) + sum(self._need(a)[1] for a in answers)
        else:
            usable = max(capacity // page_tokens, self.widest)
        self.count = usable + 1
        self._free = list(range(usable, SCRATCH_PAGE, -1))
        self._users: Counter[int] = Counter()

    @property
    def unfinished(self) -> bool:
        return bool(self._waiting or self.running)

    def admit(self, most_running: int) -> Admission:
        admission = Admission([], [])
        siblings = {answer.row: answer for answer in self.running}
        while self._waiting and len(self.running) < most_running:
            answer = self._waiting[0]
            shared, own = self._need(answer)
            sibling = siblings.get(answer.row)
            if (fresh := own if sibling else shared + own) > len(self._free):
                break
            answer.pages = sibling.pages[:shared] if sibling else []
            answer.pages += [self._free.pop() for _ in range(fresh)]
            self._users.update(answer.pages)
            if not sibling:
                siblings[answer.row] = answer
                admission.prefill.append(answer)
            elif (len(answer.prompt) - 1) % self._page_tokens:
                admission.copies.append((sibling.pages[shared], answer.pages[shared]))
            self.running.append(self._waiting.popleft())
        return admission

    def release_done(self) -> None:
        for page in (page for answer in self.running if answer.done for page in answer.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        self.running = [answer for answer in self.running if not answer.done]

    def _need(self, answer: Answer) -> tuple[int, int]:
        return pages_needed(len(answer.prompt), self._new_tokens, self._page_tokens)
