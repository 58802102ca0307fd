"""What a rank and its tool server tell each other, as lines of JSON."""

from dataclasses import dataclass, field
from typing import Any

from conf.schema import Config
from conf.sections import Data, Generation
from conf.site import cache_folder
from runtime.rewards.specs import read_specs


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    generation: Generation
    data: Data
    # The folders of the model whose tokenizer reads the data, and of the cache.
    model: str
    cache: str
    end_tokens: list[int]
    # The most tokens in a prompt with its observation.
    prompt_room: int
    # None until the launch has asked the tools for them.
    schemas: list[dict[str, Any]] | None = None
    # The most calls at once.
    workers: int = 1
    # The user has reward functions, which may take the environment.
    keeps_state: bool = False

    @staticmethod
    def of(config: Config, model: str, end_tokens: list[int], prompt_room: int) -> "ServerSettings":
        return ServerSettings(
            generation=config.generation,
            data=config.data,
            model=model,
            cache=str(cache_folder(config.cache_dir)),
            end_tokens=end_tokens,
            prompt_room=prompt_room,
            keeps_state=any(each.takes_kwargs for each in read_specs(config.reward)),
        )


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    """A turn that has been sampled; or with no `tokens`, an environment to be reset."""

    # Names the answer among those that are under way.
    number: int
    # The row of the data, and its folder.
    folder: str
    row: int
    seed: int
    # `Episode`'s fields.
    episode: dict[str, Any] = field(default_factory=dict)
    # The turn's ids, and those that led up to it: the prompt, or the last results.
    tokens: list[int] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)
    # False if the length limit cut it off.
    ended: bool = True
    # The tokens that the answer may still grow by.
    room: int = 0


@dataclass(kw_only=True)
class TurnReply:
    number: int
    episode: dict[str, Any] = field(default_factory=dict)
    # The results' ids, or after a reset the prompt's.
    tokens: list[int] = field(default_factory=list)
    # No turn follows.
    done: bool = False
    # For the log: what went wrong, by kind. And why the environment failed, if it did.
    warnings: dict[str, str] = field(default_factory=dict)
    failure: str | None = None
