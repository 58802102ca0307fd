"""Replaces a run's plan at the start of a job, where `search.replan` allows it.

A child process searches, so that no failure of it can harm the run. It only answers: the
supervisor, which holds the run's lock, stores the plan.

python -P -m toolkit.lifecycle.replan RUN_DIR STEP PLAN_FILE
"""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from conf.errors import InputError
from conf.schema import Config
from search.plan.plan import Plan, Prediction, load_plan
from slurm.environment import checkout_path, python_module
from toolkit.lifecycle.jobs import wanted_memory_gb
from toolkit.planning.nodes import granted_gb
from toolkit.planning.replanning import find_growth, replan
from toolkit.run_folder.run import Run, tail
from toolkit.terminal import cli

# Beyond the search: imports on a cold file system, and the exact prices.
_EXTRA_SECONDS = 300


def replan_if_grown(
    run: Run,
    config: Config,
    predicted: Prediction,
    step: int,
    *,
    give_up: Callable[[], bool],
    say: Callable[[str], None],
) -> Prediction:
    """Returns the prediction that now holds. `step` is that of the checkpoint."""
    try:
        if not (growth := find_growth(config, predicted, run, step)):
            return predicted
        say(f"{growth} Planning again for them (search.replan).")
        plan, sentence = _ask_child(run, step, 2 * config.search.seconds + _EXTRA_SECONDS, give_up)
        # The note comes first, so that no plan changes in silence. The plan and its prediction are
        # one file, which is replaced atomically.
        run.note_changes(step, [f"{growth} {sentence}"])
        plan.save(run.plan)
    except (InputError, OSError) as error:
        say(f"warning: Keeping the plan, as planning again failed: {error}")
        return predicted
    say(sentence)
    return plan.predicted


def _ask_child(
    run: Run, step: int, seconds: float, give_up: Callable[[], bool]
) -> tuple[Plan, str]:
    deadline, log = time.monotonic() + seconds, run.logs / "replan.log"
    with TemporaryDirectory() as folder, log.open("wb") as output:
        path = Path(folder) / "plan.yaml"
        command = python_module("toolkit.lifecycle.replan", run.path, step, path)
        environment = os.environ | checkout_path()
        child = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            while child.poll() is None:
                if give_up():
                    raise InputError("the job was told to stop.")
                if time.monotonic() > deadline:
                    raise InputError(f"it had not ended after {seconds:.0f} s.")
                time.sleep(0.1)
        finally:
            child.kill()
            child.wait()
        if child.returncode:
            last = tail(log, 1).removeprefix("error: ")
            raise InputError(f"{last} (exit status {child.returncode}; see {log})".strip())
        return load_plan(path), path.with_suffix(".txt").read_text("utf-8")


def _host_gb(predicted: Prediction) -> float:
    """A node's memory in this job. Where Slurm does not say, what a launch would ask for."""
    return granted_gb() or wanted_memory_gb(predicted)


def _main(argv: list[str]) -> int:
    run, step, path = Run(argv[0]), int(argv[1]), Path(argv[2])
    predicted = load_plan(run.plan).predicted
    if not (growth := find_growth(Config.load(run.config), predicted, run, step)):
        raise InputError(f"{run.metrics} shows no growth up to step {step}.")
    plan, sentence = replan(run, growth, _host_gb(predicted))
    plan.save(path)
    path.with_suffix(".txt").write_text(sentence, "utf-8")
    return 0


if __name__ == "__main__":
    cli.run(_main)
