"""What a campaign takes besides its `base` and its `grid`."""

from dataclasses import dataclass

from conf.keys import key


@dataclass(frozen=True, kw_only=True)
class Settings:
    run_dir: str | None = key(None, "The campaign's folder. It must be set.")
    repeats: int = key(1, "Runs of each cell, with the same seed and plan.", least=1)
    max_jobs: int = key(8, "The most jobs that run at once, whatever their size.", least=1)
    max_gpu_hours: float | None = key(
        None, "No run starts that would take the campaign over this. Unset: no limit.", least=0
    )
    retry: bool = key(True, "Run the cells that have failed again.")
    wait: bool = key(False, "Follow the jobs to their end.")
    dry_run: bool = key(False, "Check, plan and print; write and submit nothing.")
    stop: bool = key(False, "Cancel the campaign's Slurm jobs.")
    json: bool = key(False, "Print one JSON object on stdout.")
