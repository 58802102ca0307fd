"""The folder of a `--multirun` sweep: the runs `0`, `1` and so on, and what was asked of each."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from conf.files import write_document
from conf.keys import flatten
from conf.schema import Config
from runtime.folder import read_log_record
from toolkit.run_folder.run import Run


@dataclass(frozen=True, kw_only=True)
class SweptRun:
    """What stands for a run until it has a folder of its own."""

    keys: dict[str, Any]
    # Why its launch failed.
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class _SweepRecord:
    """The content of multirun.json, by the runs' folders."""

    runs: dict[str, SweptRun]


class Multirun:
    """A sweep's folder. Its only subfolders are the runs, so a loop over `*/` meets no other."""

    # Where its runs are, and what one is called.
    parent, unit = "", "run"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.results = self.path / "results.csv"
        self.stop_request = self.path / "stop-request"
        self._record = self.path / "multirun.json"

    def run(self, name: str) -> Run:
        return Run(self.path / name)

    def names(self) -> list[str]:
        """The runs that were asked for or launched here, in their order."""
        numbered = (path.name for path in self.path.glob("[0-9]*") if path.name.isdecimal())
        launched = {name for name in numbered if self.run(name).is_launched()}
        return sorted(launched | self.asked().keys(), key=int)

    def asked(self) -> dict[str, SweptRun]:
        record = read_log_record(self._record, _SweepRecord)
        return record.runs if record else {}

    def begin(self, configs: Sequence[Config]) -> None:
        self.stop_request.unlink(missing_ok=True)
        self._save({str(n): SweptRun(keys=set_keys(config)) for n, config in enumerate(configs)})

    def note_error(self, name: str, error: str) -> None:
        if name in (runs := self.asked()):
            self._save(runs | {name: replace(runs[name], error=error)})

    def _save(self, runs: dict[str, SweptRun]) -> None:
        write_document(self._record, asdict(_SweepRecord(runs=runs)))


def set_keys(config: Config) -> dict[str, Any]:
    """The keys that differ from their defaults, with each entry of a mapping by itself."""
    return dict(flatten(config.non_default()))
