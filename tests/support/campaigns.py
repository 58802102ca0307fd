"""Writes campaigns' files, runs them in this process, and reads their results."""

import csv
from pathlib import Path

import yaml

import conf
from tests.support.launches import stand_in
from toolkit.campaign.__main__ import main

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


def results(campaign):
    if not (campaign / "results.csv").exists():
        return []
    with (campaign / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
