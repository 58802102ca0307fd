"""A generating rank's tools: its server, and the requests that a call's sequences make of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from conf.errors import InputError
from conf.log import log
from runtime.context import RunContext
from runtime.distributed.mesh import Mesh
from runtime.generation.sequence import Sequence
from runtime.generation.tool_loop import ToolLoop
from runtime.tools.client import ToolClient
from runtime.tools.messages import ServerSettings, TurnReply, TurnRequest
from runtime.worker.batch_loader import BatchLoader
from search.plan.graph import Kind
from search.plan.sizes import Sizes

# Errors are all counted. The first of each kind is also shown, up to this many.
_SHOWN_WARNINGS = 20


class ToolCalls:
    """Only a rank that keeps a generate call's results has a server, for all those calls."""

    def __init__(
        self, run: RunContext, rank: int, sizes: Sizes, on_beat: Callable[[], None]
    ) -> None:
        config, tools, graph = run.config, run.inputs.tools, run.graph
        assert tools
        self._config, self.prompt_room = config, tools.prompt_room
        self._shown: set[str] = set()
        generating = (name for name, call in graph.calls.items() if call.kind is Kind.GENERATE)
        layouts = [run.plan.calls[name].layout for name in generating]
        stages = max(each.pp for each in layouts)
        self._workers = config.generation.tool_workers or sizes.max_num_seqs * stages
        self._client: ToolClient | None = None
        if any(rank in each.group(each.device(pp_rank=each.pp - 1), "dp") for each in layouts):
            model = run.inputs.models[graph.main_model]
            settings = ServerSettings.of(config, model, run.inputs.end_tokens, tools.prompt_room)
            settings = replace(settings, schemas=tools.schemas, workers=self._workers)
            self._client = ToolClient(settings, on_beat)

    @property
    def has_environment(self) -> bool:
        return bool(self._config.generation.environment)

    def loop(self, mesh: Mesh, share_of: Mapping[Sequence, BatchLoader], limit: int) -> ToolLoop:
        """`limit` is the call's `max_new_tokens`."""

        def submit(number: int, sequence: Sequence) -> None:
            assert self._client
            share, tokens, start = share_of[sequence], sequence.tokens, len(sequence.past_turns)
            results = tokens[sequence.past_turns.rfind(1) + 1 : start]
            self._client.submit(
                TurnRequest(
                    number=number,
                    folder=str(share.folder),
                    row=share.data_row(sequence.sample),
                    seed=sequence.seed if tokens else sequence.reset_seed,
                    episode=sequence.episode,
                    tokens=tokens[start:],
                    prefix=results or sequence.prompt.tolist(),
                    ended=sequence.ended,
                    room=limit - len(tokens),
                )
            )

        return ToolLoop(
            mesh=mesh,
            max_new_tokens=limit,
            environments=self._workers if self.has_environment else None,
            submit=submit,
            collect=self._collect,
        )

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _collect(self, seconds: float, due: int) -> list[TurnReply]:
        assert self._client
        # If it waits for all, no clock decides which sequences share a batch.
        replies = self._client.collect(seconds, count=due * self._config.runtime.deterministic)
        for reply in replies:
            if reply.failure and self._config.reward.on_error == "stop":
                raise InputError(f"{reply.failure}\nreward.on_error=skip leaves such samples out.")
            failures = (
                {"failure": f"a sample is left out. {reply.failure}"} if reply.failure else {}
            )
            for kind, warning in (failures | reply.warnings).items():
                if kind not in self._shown and len(self._shown) < _SHOWN_WARNINGS:
                    self._shown.add(kind)
                    log.warning(f"{warning}\nFurther ones of this kind are only counted.")
        return replies
