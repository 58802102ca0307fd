"""The loop of turns, by TRL's rules: what follows a turn, and when an answer is over."""

import asyncio
import time
from functools import cache
from typing import Any

from runtime.data.episode import Episode
from runtime.data.examples import template_inputs
from runtime.data.rows import Message, Record, Rows
from runtime.data.source import RowError
from runtime.tools.messages import ServerSettings, TurnReply, TurnRequest
from runtime.tools.pool import ToolError, ToolPool, ToolTimeoutError
from runtime.tools.session import Session
from runtime.tools.turn_format import TurnFormat

_MALFORMED = "The tool call is malformed, and was not run."
_rows = cache(Rows)


class Episodes:
    """Serves all the answers of a dp replica at once. It keeps nothing but their environments."""

    def __init__(self, settings: ServerSettings, form: TurnFormat, pool: ToolPool) -> None:
        self._settings, self._form, self._pool = settings, form, pool
        self._names = {each["function"]["name"] for each in settings.schemas or ()}
        self._slots = asyncio.Semaphore(settings.workers)
        self._environments: dict[int, Session] = {}
        # Each one's state after `reset`, which reward functions get if it has no later one.
        self._first_states: dict[int, dict[str, Any] | None] = {}

    async def serve(self, request: TurnRequest) -> TurnReply:
        began, episode = time.perf_counter(), Episode(**request.episode)
        reply, record = TurnReply(number=request.number), _rows(request.folder).record(request.row)
        await (self._turn if request.tokens else self._reset)(request, record, episode, reply)
        episode.seconds += time.perf_counter() - began
        reply.episode = vars(episode)
        return reply

    async def _reset(
        self, request: TurnRequest, record: Record, episode: Episode, reply: TurnReply
    ) -> None:
        """Gives the prompt. If the reset fails, that is the row's own, and the answer invalid."""
        reply.tokens = _rows(request.folder).prompt(request.row).tolist()
        session, row = self._session(), record.columns | {"prompt": record.prompt}
        try:
            found = await session.run("reset", request.seed, row=row)
            episode.environment = found["state"]
            if found["observation"]:
                reply.tokens = self._observed(record, found["observation"], episode)
            self._environments[request.number] = session
            self._first_states[request.number], episode.environment = episode.environment, None
        except (ToolError, RowError) as error:
            session.close()
            self._fail("reset()", error, record, episode, reply)

    def _observed(self, record: Record, observation: str, episode: Episode) -> list[int]:
        assert isinstance(record.prompt, list)
        *earlier, last = record.prompt
        messages = [*earlier, last | {"content": (last["content"] or "") + observation}]
        text, tokens = self._form.prompt(messages, template_inputs(record.columns)[1])
        if len(tokens) > (room := self._settings.prompt_room):
            raise RowError(
                f"with its observation the prompt has {len(tokens):,} tokens, and has room for "
                f"{room:,}. Raise data.max_prompt_tokens, within the model's positions."
            )
        episode.prompt, episode.prompt_text = messages, text
        return tokens

    async def _turn(
        self, request: TurnRequest, record: Record, episode: Episode, reply: TurnReply
    ) -> None:
        message, malformed = self._form.parse(request.prefix, request.tokens)
        episode.messages.append(message)
        calls = [each["function"] for each in message.get("tool_calls") or ()]
        allowed = episode.turns != self._settings.generation.max_turns and not episode.invalid
        if (calls or malformed) and request.ended and allowed:
            results = await self._run(request, calls, episode, reply)
            try:
                reply.tokens = self._append(request, record, results, episode)
            except RowError as error:
                reply.warnings["ends"] = f"an answer to {record.place} ends at its calls: {error}"
            if episode.overflowed:
                reply.warnings["overflow"] = (
                    f"an answer to {record.place} ends at its calls, as their results do not fit "
                    "into generation.max_new_tokens."
                )
        reply.done = len(reply.tokens) in (0, request.room)
        if reply.done and (session := self._environments.pop(request.number, None)):
            episode.environment = self._first_states.pop(request.number)
            await self._finish(session, request.seed, record, episode, reply)

    async def _run(
        self, request: TurnRequest, calls: list[Any], episode: Episode, reply: TurnReply
    ) -> list[tuple[str, str | ToolError]]:
        """Each call's name and result, in their order. With no calls, the turn was malformed."""
        results: list[tuple[str, str | ToolError]] = []
        session = self._environments.get(request.number) or self._session()
        async with self._slots:
            for number, call in enumerate(calls, 1 + episode.calls):
                name, arguments = call["name"], call["arguments"]
                if name not in self._names:
                    results.append((name, ToolError(f"Tool {name} not found.")))
                    reply.warnings["unknown"] = f"the model called {name!r:.80}, which is no tool."
                    continue
                try:
                    seed = request.seed + number
                    result = await session.run("call", seed, name=name, arguments=arguments)
                except ToolError as error:
                    result = error
                    kind = f"{name} {error.trace.partition(':')[0]}"
                    reply.warnings[kind] = f"a call of {name} failed: {error.trace}"
                results.append((name, result))
        if request.number not in self._environments:
            session.close()
        if not results:
            results = [("malformed_call", ToolError(_MALFORMED))]
            reply.warnings["malformed"] = "the model wrote a malformed call."
        episode.turns += 1
        episode.calls += len(results)
        episode.errors += sum(isinstance(result, ToolError) for _, result in results)
        return results

    def _append(
        self,
        request: TurnRequest,
        record: Record,
        results: list[tuple[str, str | ToolError]],
        episode: Episode,
    ) -> list[int]:
        """The results' ids, or none if they would pass the length limit."""
        messages = [_message(name, result) for name, result in results]
        tokens = self._form.results(messages, template_inputs(record.columns)[1])
        # A turn that a stop string ended still lacks its end token.
        tokens = tokens[self._form.is_end(request.tokens[-1]) :]
        if len(tokens) > request.room:
            episode.overflowed = True
            return []
        numbered = enumerate(results, len(episode.messages))
        episode.failed += [n for n, (_, result) in numbered if isinstance(result, ToolError)]
        episode.messages += messages
        return tokens

    async def _finish(
        self, session: Session, seed: int, record: Record, episode: Episode, reply: TurnReply
    ) -> None:
        try:
            found = await session.run("finish", seed)
            episode.reward, episode.environment = found["reward"], found["state"]
        except ToolError as error:
            if not session.diverged:
                self._fail("get_reward()", error, record, episode, reply)
        session.close()
        if session.diverged:
            episode.invalid = True
            reply.warnings["diverged"] = (
                f"an answer to {record.place} is left out. A call took its environment down, and a "
                "new one gave other results for the earlier calls."
            )

    def _fail(
        self, job: str, error: Exception, record: Record, episode: Episode, reply: TurnReply
    ) -> None:
        episode.invalid, cause = True, getattr(error, "trace", error)
        if isinstance(error, ToolTimeoutError):
            cause = "it took longer than generation.tool_timeout_seconds."
        environment = self._settings.generation.environment
        reply.failure = f"{job} of {environment} failed on {record.place}: {cause}"

    def _session(self) -> Session:
        return Session(self._pool, self._settings.generation.tool_timeout_seconds)


def _message(name: str, result: str | ToolError) -> Message:
    content = str({"error": str(result)}) if isinstance(result, ToolError) else result
    return {"role": "tool", "name": name, "content": content}
