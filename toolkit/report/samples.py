"""Picks the answers that a run's page shows. Their files may be far larger than memory."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.report.conversation import CONVERSATION_FIELDS, conversation
from toolkit.run_folder.metrics import Line, grouped, read_journal
from toolkit.terminal.text import spell_value

_TRAINING_STEPS = 5
_QUESTIONS_OF_A_SET, _ANSWERS_TO_A_QUESTION = 12, 4
_PROMPT_END = 400
# A line's other fields are what a reward function has logged with `log_extra`.
_OWN_FIELDS = {
    *("step", "format", "prompt", "completion", "reward", "question", "scores"),
    *("row", "place", "set", "data_source"),
}


@dataclass(frozen=True, kw_only=True)
class ShownQuestion:
    """One row of the data, and the answers to it in one step."""

    text: str
    # The whole prompt, where it is more than the question.
    prompt: str | None
    origin: str
    answers: list[Line]


@dataclass(frozen=True, kw_only=True)
class ShownStep:
    """One step's table of answers."""

    step: int
    questions: list[ShownQuestion]
    functions: list[str]
    has_reward: bool
    # The answers that the file holds for this step.
    saved: int

    @property
    def shown(self) -> int:
        return sum(len(question.answers) for question in self.questions)


def training_samples(path: Path, metrics: Sequence[Line], *, tools: bool) -> list[ShownStep]:
    """A few steps from the first to the newest, the newest first."""
    last, gaps = len(metrics) - 1, _TRAINING_STEPS - 1
    wanted = {metrics[last * n // gaps]["step"] for n in range(_TRAINING_STEPS) if metrics} or {1}
    steps = grouped(_answers(path, wanted), lambda line: line["step"])
    return [_step(steps[step], len(steps[step]), tools) for step in sorted(steps, reverse=True)]


def held_out_samples(path: Path, evaluations: Sequence[Line], *, tools: bool) -> list[ShownStep]:
    """The first questions of each set, at the newest evaluation and at the first."""
    wanted = {line["step"] for line in (*evaluations[:1], *evaluations[-1:])}
    saved, kept = Counter[int](), []
    questions: dict[tuple[Any, ...], Counter[str]] = {}
    for line in _answers(path, wanted):
        saved[line["step"]] += 1
        seen = questions.setdefault((line["step"], _origin(line, "set", "data_source")), Counter())
        if (row := _row(line)) in seen or len(seen) < _QUESTIONS_OF_A_SET:
            seen[row] += 1
            kept += [line] * (seen[row] <= _ANSWERS_TO_A_QUESTION)
    steps = grouped(kept, lambda line: line["step"])
    return [_step(steps[step], saved[step], tools) for step in sorted(steps, reverse=True)]


def _answers(path: Path, steps: Collection[int]) -> Iterator[Line]:
    whole = (line for line in read_journal(path) if line.keys() >= {"prompt", "completion"})
    return (line for line in whole if line["step"] in steps)


def _step(lines: list[Line], saved: int, tools: bool) -> ShownStep:
    answers = [_answer(line, tools) for line in lines]
    rows = grouped(answers, lambda answer: _row(answer["line"])).values()
    return ShownStep(
        step=lines[0]["step"],
        questions=[_question(each[0]["line"], each) for each in rows],
        functions=list(dict.fromkeys(name for answer in answers for name in answer["scores"])),
        has_reward=any("reward" in line for line in lines),
        saved=saved,
    )


def _answer(line: Line, tools: bool) -> Line:
    # Without tools, `messages` is a column that a reward function has logged.
    parts = conversation(line) if tools else []
    own = _OWN_FIELDS.union(CONVERSATION_FIELDS) if parts else _OWN_FIELDS
    return {
        "text": line["completion"],
        "conversation": parts,
        "reward": line.get("reward"),
        "scores": line["scores"] if isinstance(line.get("scores"), dict) else {},
        "extras": {name: value for name, value in line.items() if name not in own},
        "line": line,
    }


def _question(line: Line, answers: list[Line]) -> ShownQuestion:
    prompt = spell_value(line["prompt"])
    # Earlier releases saved no question. It comes after any system prompt and examples.
    end = prompt if len(prompt) <= _PROMPT_END else f"…{prompt[-_PROMPT_END:]}"
    text = spell_value(line.get("question") or end)
    return ShownQuestion(
        text=text,
        prompt=None if prompt == text else prompt,
        origin=_origin(line, "set", "data_source", "place"),
        answers=answers,
    )


def _row(line: Line) -> str:
    return spell_value([line.get("row"), line["prompt"]])


def _origin(line: Line, *fields: str) -> str:
    return " · ".join(spell_value(line[name]) for name in fields if line.get(name) is not None)
