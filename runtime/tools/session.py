"""One answer's calls, and the environment that they act on."""

from typing import Any

from runtime.tools.pool import ToolError, ToolPool, ToolWorker, WorkerLostError


class Session:
    """It holds a worker from its first job until `close`.

    A call that hangs or dies takes the environment with it. The next job then gets a new one, which
    is reset and given the earlier calls again. If those give other results, it has `diverged`.
    """

    def __init__(self, pool: ToolPool, seconds: float) -> None:
        self._pool, self._seconds = pool, seconds
        self._worker: ToolWorker | None = None
        # From `reset` on: each job that came back, with what the model saw of it.
        self._history: list[tuple[str, int, dict[str, Any], str]] = []
        self.diverged = False

    async def run(self, job: str, seed: int, **arguments: Any) -> Any:
        """Runs a method of the `Toolbox`."""
        if not self._worker:
            await self._recover()
        result, seen = await self._attempt(job, seed, arguments)
        if job == "reset" or self._history:
            self._history.append((job, seed, arguments, seen))
        if isinstance(result, ToolError):
            raise result
        return result

    def close(self) -> None:
        if self._worker:
            self._pool.give_back(self._worker)
            self._worker = None

    async def _recover(self) -> None:
        self._worker = await self._pool.take()
        try:
            for job, seed, arguments, seen in self._history:
                self.diverged |= (await self._attempt(job, seed, arguments))[1] != seen
        except WorkerLostError:
            self.diverged = True
            raise

    async def _attempt(self, job: str, seed: int, arguments: dict[str, Any]) -> tuple[Any, str]:
        assert self._worker
        try:
            result = await self._worker.run(job, seed, self._seconds, **arguments)
        except WorkerLostError:
            self._pool.kill(self._worker)
            self._worker = None
            raise
        except ToolError as error:
            return error, str(error)
        return result, result["observation"] if job == "reset" else str(result)
