"""Writes campaigns' files, runs them in this process, and reads their results."""

import csv
import json
from pathlib import Path

import yaml

import conf
from conf.convert import convert
from conf.schema import Config
from tests.support.launches import stand_in
from toolkit.campaign.__main__ import main
from toolkit.run_folder.run import Outcome, Run

EXAMPLES = Path(conf.__file__).parent.parent / "examples/campaigns"


class Trial:
    """A campaign whose ranks are stand-ins, which start in a moment."""

    def __init__(self, folder, *keys, acts="finish"):
        self.file, self.path = folder / "campaign.yaml", folder / "campaign"
        self.base = [*stand_in(folder, acts), "algorithm=sft", "train.steps=3", *keys]

    def write(self, grid, **settings):
        content = {"run_dir": str(self.path), "base": self.base, "grid": grid, **settings}
        self.file.write_text(yaml.safe_dump(content, sort_keys=False))
        return self

    def run(self, *arguments):
        return main([str(self.file), *arguments])

    def column(self, name):
        return [row[name] for row in results(self.path)]

    def starts(self):
        """How often each run's ranks were started."""
        logs = (self.path / folder / "starts.jsonl" for folder in self.column("folder"))
        return [log.read_text().count("\n") if log.exists() else 0 for log in logs]


def logged_run(path, keys, metrics=(), evaluations=(), *, finished=True):
    """A run folder with these journals, as if it had trained. `keys` are nested."""
    run = Run(path)
    steps = {"steps": len(metrics) + (not finished), **keys.get("train", {})}
    final = {"final": False, **keys.get("checkpoint", {})}
    keys = {"algorithm": {"name": "grpo"}, **keys, "train": steps, "checkpoint": final}
    convert(keys, Config).save(run.config)
    write_lines(run.metrics, ({"step": step, **line} for step, line in enumerate(metrics, 1)))
    write_lines(run.evaluations, evaluations)
    run.save_outcome(
        Outcome(state="finished" if finished else "failed", message="" if finished else "It broke.")
    )
    run.launch_lock.touch()
    if finished:
        run.note_saved(finished_step=len(metrics), evaluated=not metrics)
    return run


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def results(campaign):
    if not (campaign / "results.csv").exists():
        return []
    with (campaign / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
