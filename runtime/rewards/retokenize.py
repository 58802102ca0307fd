"""Writes prompts and answers in a reward model's tokens, as it saw such texts in training."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from conf.sections import Data
from runtime.data.alignment import Conversation
from runtime.data.chat import ChatTemplate, with_template
from runtime.data.episode import Episode
from runtime.data.examples import template_inputs
from runtime.data.rows import Message, Record
from runtime.data.source import RowError
from runtime.data.text import Text
from runtime.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from runtime.folder import Inputs
from runtime.rewards.process import RewardError
from search.plan.model.reading import read_spec


class Retokenizer:
    def __init__(
        self, data: Data, inputs: Inputs, model: str, main_model: str, cache: Path
    ) -> None:
        self._name = "the reward model" if model == "reward" else f"the reward model {model}"
        folder, main = Path(inputs.models[model]), Path(inputs.models[main_model])
        self._settings, self._tokenizer = data, _reward_tokenizer(data, folder, main, cache)
        self._tools = inputs.tools.schemas if inputs.tools else None
        self._positions = read_spec(folder).max_positions
        self._texts = {Path(each): Text(each) for each in (inputs.data, inputs.eval_data) if each}

    def tokens(
        self,
        data_folder: Path | str,
        rows: Sequence[int],
        responses: Sequence[Iterable[int]],
        episodes: Sequence[Episode] = (),
    ) -> list[np.ndarray]:
        """Each sample's whole text. One that is over the model's positions loses its start."""
        text = self._texts[Path(data_folder)]
        turns: Sequence[Episode | None] = [*episodes] or [None] * len(rows)
        samples = zip(rows, responses, turns, strict=True)
        encoded = (self._encode(text, *sample) for sample in samples)
        return [np.array(self._tokenizer.shorten(e, self._positions), np.int64) for e in encoded]

    def render(self, record: Record, completion: str) -> str:
        if isinstance(record.prompt, str):
            return record.prompt + completion
        *messages, last = record.prompt
        if last["role"] == "assistant":
            messages.append({**last, "content": (last["content"] or "") + completion})
        else:
            messages += [last, {"role": "assistant", "content": completion}]
        try:
            return self._chat(record, messages)
        except RowError as error:
            if not completion:
                return self.render(record, " ")  # Mistral's templates refuse an empty answer.
            raise RewardError(f"{record.place}: for {self._name}, {error}") from None

    def render_turns(self, record: Record, episode: Episode) -> str:
        """The whole conversation. If the template refuses its calls, they become one answer."""
        record = replace(record, prompt=episode.prompt or record.prompt)
        assert isinstance(record.prompt, list)
        if len(episode.messages) > 1 or episode.messages[0].get("tool_calls"):
            with suppress(RowError):
                return self._chat(record, record.prompt + episode.messages)
        return self.render(record, "\n\n".join(each["content"] for each in episode.messages))

    def _chat(self, record: Record, messages: list[Message]) -> str:
        if not self._tokenizer.template:
            return "\n\n".join(message["content"] or "" for message in messages)
        tools, variables = template_inputs(record.columns)
        return self._template.render(Conversation(messages, self._tools or tools, variables))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, [], self._settings)

    def _encode(
        self, text: Text, row: int, response: Iterable[int], episode: Episode | None
    ) -> list[int]:
        record, tokenizer = text.rows.record(row), self._tokenizer
        plain = isinstance(record.prompt, str)
        if episode:
            whole = self.render_turns(record, episode)
        else:
            completion = text.continuation(row, response) if plain else text.completion(response)
            whole = self.render(record, completion)
        [tokens] = tokenizer.encode([whole])
        if plain or not tokenizer.template:
            # A reward model is trained on plain text that ends with its end token.
            ended = tokenizer.end is None or tokens[-1:] == [tokenizer.end]
            tokens = tokenizer.started(tokens if ended else [*tokens, tokenizer.end or 0])
        return tokens or [0]


def _reward_tokenizer(data: Data, folder: Path, main: Path, cache: Path) -> Tokenizer:
    """The reward model's tokenizer. The main model's stands in for it, or for its template."""
    own = load_tokenizer(folder, cache) if has_tokenizer(folder) else None
    if own and own.template:
        return own
    fallback = with_template(load_tokenizer(main, cache), data.chat_template)
    if own and (data.chat_template or own.understands(fallback)):
        return replace(own, template=fallback.template)
    return own or fallback
