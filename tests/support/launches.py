"""Runs the commands as a user does, and watches and harms their ranks from outside."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm.ranks import MARK

# Nothing here may be run as shell, or be read by Slurm or submitit as a pattern.
ODD = """a b'c"d$(touch ran)`touch ran`;%j%A=e,f\\g#ü✓"""
QUICK = ("profile=datasheet", "plan=heuristic", "generation.max_new_tokens=6", "train.batch_size=4")

# The actor and the critic are reallocated, across the nodes. tp would cost megatron's import.
SPREAD_PLAN = """format: 1
calls:
  actor_gen:    {first_device: 0, dp: 4}
  ref_inf:      {first_device: 1, pp: 2}
  critic_inf:   {first_device: 3}
  actor_train:  {first_device: 0, dp: 2, pp: 2}
  critic_train: {first_device: 1, dp: 2}
"""

GATED_REWARD = '''
import os, time
from pathlib import Path
from runtime.rewards.builtin import letters

def score(prompts, completions, completion_ids, **columns):
    """Waits while the run has as many steps as its gate allows, unless it is to stop."""
    run = Path(os.environ["GATED_RUN"])
    gate, metrics, stop = run / "gate", run / "metrics.jsonl", run / "logs/stop-request"
    while gate.exists() and metrics.exists():
        if metrics.read_text().count("\\n") < int(gate.read_text()):
            break
        (run / "at-the-gate").touch()
        if stop.exists() and time.time() > stop.stat().st_mtime + 1.5:
            break
        time.sleep(0.05)
    return letters(prompts, completions, completion_ids)
'''
# SmolLM2 solves no GSM8K problem in 16 tokens, and equal rewards would leave no gradient.
LENGTH_REWARD = """
def length(completions, **_):
    return [len(str(each)) / 100 for each in completions]
"""


def command_line(name, *arguments):
    return [sys.executable, "-m", f"toolkit.{name}", *map(str, arguments)]


def toolkit(name, *arguments, status=0, env=None, before=(), cwd=None):
    done = subprocess.run(
        [*before, *command_line(name, *arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    done.said = done.stdout + done.stderr
    assert done.returncode == status, done.said
    assert status != 2 or "Traceback" not in done.said
    return done


def launch(*arguments, **options):
    return toolkit("launch", *arguments, **options)


def status_of(run):
    done = subprocess.run(command_line("status", run, "json=true"), capture_output=True)
    return json.loads(done.stdout)


@contextmanager
def launching(*arguments, env=None):
    """A launch in the background, in a process group of its own as in a terminal."""
    with subprocess.Popen(
        command_line("launch", *arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
        start_new_session=True,
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def document(path):
    return json.loads(path.read_text()) if path.exists() else {}


def stand_in(folder, acts):
    """The keys that put stand-in ranks in place of the runtime."""
    python = folder / "stand-in"
    script = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in.py"))])
    python.write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    python.chmod(0o755)
    return (*QUICK, f"cluster.python={python}", f"+cluster.env.STAND_IN='{acts}'")


def starts(run):
    """What the stand-in saw, each time that it was started."""
    return lines(run / "starts.jsonl")


def processes(name, value):
    """The environment of each live process that a supervisor started with this variable set."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pairs = os.fsdecode((path / "environ").read_bytes()).split("\0")
            environment = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
            if MARK in environment and environment.get(name) == str(value):
                found[int(path.name)] = environment
    return found


class GatedRun:
    """PPO on the tiny model, which a test can hold at a step of its choice."""

    def __init__(self, folder, name="run", steps=20):
        self.path, self.steps = folder / name, steps
        (folder / "gated.py").write_text(GATED_REWARD)
        (folder / "spread.yaml").write_text(SPREAD_PLAN)
        self.env = {"GATED_RUN": str(self.path)}
        self.keys = (
            *(f"run_dir={self.path}", f"reward.fn={folder}/gated.py:score", f"train.steps={steps}"),
            *(f"plan={folder}/spread.yaml", "profile=datasheet", "reward.timeout_seconds=600"),
            *("cluster.nodes=2", "cluster.devices_per_node=2", "cluster.threads=1"),
            *("generation.max_new_tokens=6", "generation.samples_per_prompt=2", "train.lr=1e-3"),
            *("train.batch_size=4", "checkpoint.every_steps=2", "algorithm.kl_target=0.01"),
            "reward.try_first=false",
        )

    def hold_at(self, step):
        self.path.mkdir(exist_ok=True)
        (self.path / "gate.new").write_text(str(step))
        (self.path / "gate.new").replace(self.path / "gate")

    def release(self):
        self.hold_at(self.steps)

    def is_held(self):
        """At the gate, with the checkpoint before it published."""
        step = int((self.path / "gate").read_text())
        saved = step < 2 or any(
            (self.path / f"checkpoints/step-{n}").exists() for n in (step - step % 2, step)
        )
        if not (saved and len(lines(self.path / "metrics.jsonl")) >= step):
            return False
        (self.path / "at-the-gate").unlink(missing_ok=True)
        time.sleep(0.2)
        return (self.path / "at-the-gate").exists()

    def processes(self):
        return processes("GATED_RUN", self.path)

    def pid(self, rank):
        return next(
            (pid for pid, seen in self.processes().items() if seen.get("PMI_RANK") == str(rank)),
            None,
        )

    def weights(self):
        files = sorted(self.path.glob("export/*/*.safetensors"))
        assert len(files) == 2
        return [path.read_bytes() for path in files]

    def assert_same_as(self, unbroken):
        steps = [line["step"] for line in lines(self.path / "metrics.jsonl")]
        assert steps == list(range(1, self.steps + 1))
        assert lines(self.path / "samples.jsonl") == lines(unbroken.path / "samples.jsonl") != []
        assert self.weights() == unbroken.weights()
