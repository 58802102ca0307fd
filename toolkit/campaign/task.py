"""Trains one cell, in an array's task or under the command, and enters its result."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conf.files import read_document
from conf.site import installed_version
from slurm import queue
from toolkit.campaign.folders import report_if_over
from toolkit.campaign.ledger import Campaign
from toolkit.campaign.progress import refresh
from toolkit.lifecycle import supervisor
from toolkit.run_folder.run import Outcome, Run
from toolkit.terminal import cli

_PACKAGES = ("reshard", "torch", "megatron-core", "triton", "flash-attn", "transformers", "mpi4py")


@contextmanager
def accounted(run: Run, job: str | None = None) -> Iterator[bool]:
    """Yields whether the run is still wanted and affordable. Afterwards, updates results.csv."""
    campaign, name, began = Campaign(run.path.parent.parent), run.path.name, time.monotonic()
    with campaign.editing() as ledger:
        row, requeued = ledger.rows.get(name), run.outcome() is not None
        if row and not requeued:  # Earlier runs may have cost more than was predicted.
            ledger.admit([name], beside=["running"])
        if row and (requeued or ledger.rows[name].state != "over_budget"):
            ledger.change(name, state="running", reason="", job=job, versions=_versions())
        else:
            reason = ledger.rows[name].reason if row else "The grid no longer has this cell."
            run.save_outcome(Outcome(state="stopped", message=reason))
            row = None
    if not row:
        yield False
        return
    try:
        yield True
    finally:
        hours = (time.monotonic() - began) * (row.device_count or 0) / 3600
        with campaign.editing() as ledger:
            if name in ledger.known:
                ledger.change(name, state="running", gpu_hours=row.gpu_hours + hours)
            # This enters its ending, and that of any other whose node died without a word.
            refresh(campaign, ledger)


def _versions() -> str:
    found = {"python": platform.python_version()} | {p: installed_version(p) for p in _PACKAGES}
    return "; ".join(f"{name} {version}" for name, version in found.items() if version)


def _main(argv: list[str]) -> int:
    """An array's task. It takes `--array FILE`, which lists each task's run folder."""
    run = Run(read_document(Path(argv[-1]))["runs"][int(os.environ["SLURM_ARRAY_TASK_ID"])])
    with accounted(run, queue.own_job()) as wanted:
        status = supervisor.main([str(run.path)]) if wanted else 0
    report_if_over(campaign := Campaign(run.path.parent.parent), campaign.load())
    return status


if __name__ == "__main__":
    cli.run(_main)
