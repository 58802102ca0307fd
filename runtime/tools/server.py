"""A process that serves one rank's turns. It ends, with all its workers, when the rank has gone."""

import asyncio
import json
import socket
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from conf.errors import InputError
from runtime.data.chat import with_template
from runtime.data.tokenizer import SETTINGS, load_tokenizer
from runtime.rewards.child import LOAD_SECONDS, do_without_torch, outlast_stop_signals
from runtime.tools.episodes import Episodes
from runtime.tools.messages import ServerSettings, TurnRequest
from runtime.tools.pool import MAX_LINE, ToolError, ToolPool
from runtime.tools.turn_format import TurnFormat
from search.plan.model.config import read_json

_BEAT_SECONDS = 1.0


def main(descriptor: int) -> None:
    outlast_stop_signals()
    do_without_torch()
    with suppress(ConnectionError):
        asyncio.run(_Server().run(socket.socket(fileno=descriptor)))


class _Server:
    """Its first line in has the settings. Each line out is [KIND, BODY]."""

    async def run(self, rank: socket.socket) -> None:
        reader, self._writer = await asyncio.open_connection(sock=rank, limit=MAX_LINE)
        settings = msgspec.convert(json.loads(await reader.readline()), ServerSettings)
        generation = settings.generation
        toolbox = {
            "tools": generation.tools,
            "environment": generation.environment,
            "max_bytes": generation.tool_max_bytes,
            "keeps_state": settings.keeps_state,
        }
        with closing(ToolPool(toolbox)) as pool:
            self._episodes = asyncio.create_task(self._load(settings, pool))
            # The loop holds its tasks only weakly.
            self._busy = {asyncio.create_task(self._guarded(self._episodes))}
            beats = asyncio.create_task(self._beat())
            while line := await reader.readline():
                task = asyncio.create_task(self._guarded(self._serve(line)))
                self._busy.add(task)
            for task in (beats, *self._busy):
                task.cancel()

    async def _load(self, settings: ServerSettings, pool: ToolPool) -> Episodes:
        await pool.load()
        found = await _describe(pool) if settings.schemas is None else {"schemas": settings.schemas}
        model = Path(settings.model)
        tokenizer = load_tokenizer(model, Path(settings.cache))
        tokenizer = with_template(tokenizer, settings.data.chat_template)
        own = read_json(model / SETTINGS) if (model / SETTINGS).exists() else {}
        form = TurnFormat(
            tokenizer,
            settings.end_tokens,
            settings.data,
            found["schemas"],
            own.get("response_template"),
        )
        self._send("ready", found)
        return Episodes(replace(settings, schemas=found["schemas"]), form, pool)

    async def _serve(self, line: bytes) -> None:
        request = TurnRequest(**json.loads(line))
        self._send("reply", vars(await (await self._episodes).serve(request)))

    async def _guarded(self, work: Any) -> None:
        """Whatever goes wrong reaches the rank, which would else wait for ever."""
        try:
            await work
        except InputError as error:
            self._send("refusal", str(error))
        except Exception as error:
            self._send("crash", repr(error))
            raise
        finally:
            self._busy.discard(asyncio.current_task())

    async def _beat(self) -> None:
        """Every job has a time limit, so as long as this loop runs, a long wait is no hang."""
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if self._busy:
                self._send("beat", None)

    def _send(self, kind: str, body: Any) -> None:
        self._writer.write(json.dumps([kind, body]).encode() + b"\n")


async def _describe(pool: ToolPool) -> dict[str, Any]:
    worker = await pool.take()
    try:
        found: dict[str, Any] = await worker.run("describe", 0, LOAD_SECONDS)
    except ToolError as error:
        raise InputError(f"The tools cannot be described to the model: {error}") from None
    finally:
        pool.kill(worker)
    return found
