"""Reads a `--multirun` folder as a campaign, whose grid is the keys in which its runs differ."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from conf.schema import KEYS, schema_name
from slurm.commands import SlurmError
from slurm.queue import Snapshot
from toolkit.campaign.ledger import Ledger
from toolkit.campaign.progress import look_at
from toolkit.campaign.ranking import compares_speed
from toolkit.campaign.table import Row
from toolkit.run_folder.multirun import Multirun, set_keys
from toolkit.run_folder.state import RunState
from toolkit.terminal.text import spell_value

# A launch fills these in by itself.
_NO_AXES = ("run_dir", "data.template_date", "wait", "json")


def read_multirun(sweep: Multirun) -> tuple[Ledger, SlurmError | None]:
    """The runs, and the error if Slurm was needed and is silent.

    Their own configs label them, since a later sweep into the folder leaves finished runs alone.
    """
    asked, snapshot = sweep.asked(), Snapshot()
    rows, keys, silence = {}, {}, None
    for name in sweep.names():
        run, row = sweep.run(name), Row(cell=int(name), repeat=1, values={})
        if config := RunState(run).config:
            keys[name] = set_keys(config)
            row = replace(row, device_count=config.cluster.devices, plan_source=config.plan)
        elif name in asked:
            keys[name] = asked[name].keys
        if plan := run.stored_plan():
            seconds, source = plan.predicted.step_seconds, plan.predicted.profile
            row = replace(row, predicted_step_seconds=seconds, profile_source=source)
        try:
            row = look_at(run, row, snapshot)
        except SlurmError as error:
            row, silence = replace(row, state="queued"), error
        if row.state == "planned" and name in asked and asked[name].error:
            row = replace(row, state="failed", reason=asked[name].error)
        rows[name] = row
    axes = _axes(keys.values())
    shown = ["algorithm" if axis == "algorithm.name" else axis for axis in axes]
    for name, row in rows.items():
        values = [_value(keys[name], axis) if name in keys else "?" for axis in axes]
        rows[name] = replace(row, values=dict(zip(shown, values, strict=True)))
    return Ledger(rows=rows, former={}, max_gpu_hours=None), silence


def _axes(runs: Collection[dict[str, Any]]) -> list[str]:
    """The keys that tell the runs apart, without those that only follow from earlier ones.

    So a sweep over `algorithm` has one axis, whatever else the algorithms' files set. Keys that
    leave the result alone are tried last: a run that resumed on other nodes stays in its group.
    """
    names = dict.fromkeys(["algorithm.name", *(name for keys in runs for name in keys)])
    axes: list[str] = []
    for name in sorted(names, key=lambda name: (_leaves_result_alone(name), name == "seed")):
        if name not in _NO_AXES and _kinds(runs, [*axes, name]) > _kinds(runs, axes):
            axes.append(name)
    return sorted(axes, key=lambda name: name == "seed")


def _leaves_result_alone(name: str) -> bool:
    return compares_speed([name]) or name.startswith(("checkpoint.", "log.", "watchdog."))


def _kinds(runs: Collection[dict[str, Any]], axes: list[str]) -> int:
    return len({spell_value([_value(keys, axis) for axis in axes]) for keys in runs})


def _value(keys: dict[str, Any], name: str) -> Any:
    known = KEYS.get(schema_name(name))
    return keys.get(name, known and known.default)
