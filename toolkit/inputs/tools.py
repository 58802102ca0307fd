"""Checks the tools, the environment and the model's form of a call, before any job is queued."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from conf.errors import InputError, warn
from conf.schema import Config
from runtime.data.builtin import SYNTHETIC
from runtime.data.episode import Episode
from runtime.data.rows import Rows
from runtime.data.text import Text
from runtime.folder import ToolInputs
from runtime.tools.client import ToolClient
from runtime.tools.messages import ServerSettings, TurnReply, TurnRequest
from search.plan.graph import Graph, Kind
from toolkit.inputs.data import DataReader


class ToolTrial:
    """The tools in processes of their own, as the job will have them. No tool is called."""

    def __init__(self, config: Config, client: ToolClient, prompt_room: int) -> None:
        self._config, self._client, found = config, client, client.describe()
        self.environment = environment = config.generation.environment or ""
        self.inputs = ToolInputs(
            schemas=found["schemas"],
            prompt_room=prompt_room,
            reward=environment.rpartition(":")[2] if found["rewards"] else None,
        )

    def episode(self, rows: Rows, row: int, answer: str) -> Episode:
        """A made-up answer to the row, with the environment after its `reset`."""
        episode = Episode()
        if self.environment:
            request = TurnRequest(number=0, folder=str(rows.folder), row=row, seed=0)
            opened = self._ask(request)
            added = max(self.inputs.observation_tokens, len(opened.tokens) - len(rows.prompt(row)))
            self.inputs = replace(self.inputs, observation_tokens=added)
            tokens = Text(rows.folder).encode(answer)
            request = replace(request, episode=opened.episode, prefix=opened.tokens, ended=False)
            episode = Episode(**self._ask(replace(request, tokens=tokens)).episode)
        return replace(episode, messages=[{"role": "assistant", "content": answer}])

    def _ask(self, request: TurnRequest) -> TurnReply:
        self._client.submit(request)
        [reply] = self._client.collect(count=1)
        if reply.failure:
            message = (
                f"{reply.failure}\nThat was a trial before any job, in which no tool is called. If "
                "the environment works only in the job, set reward.try_first=false."
            )
            if self._config.reward.on_error == "stop":
                raise InputError(message)
            warn(message)
        return reply


@contextmanager
def load_tools(config: Config, graph: Graph, reader: DataReader) -> Iterator[ToolTrial | None]:
    """From here on, the reader writes the tools' descriptions into the prompts."""
    if not (config.generation.has_tools and graph.has(Kind.GENERATE)):
        yield None
        return
    key = "generation.tools" if config.generation.tools else "generation.environment"
    if not reader.recipe or SYNTHETIC in (config.data.path, config.eval.path):
        raise InputError(
            f"{key} needs a model with a tokenizer, and prompts that are not synthetic."
        )
    if config.workload.force_lengths:
        raise InputError(f"{key} needs the model to end its turns: unset workload.force_lengths.")
    room = reader.recipe.limits.prompt_room
    settings = ServerSettings.of(config, str(reader.folder), reader.end_tokens, room)
    with closing(ToolClient(settings)) as client:
        trial = ToolTrial(config, client, room)
        reader.recipe = replace(
            reader.recipe,
            settings=replace(config.data, as_chat=True),
            tools=trial.inputs.schemas,
            observed=bool(config.generation.environment),
        )
        yield trial
