"""Runs Slurm's own commands."""

import os
import subprocess

# These would filter or reshape what the commands print.
_OUTPUT_SETTINGS = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SLURM_TIME_FORMAT")


class SlurmError(Exception):
    """A command is missing, timed out, or was refused."""


def ask(*command: str, timeout: float = 60) -> str:
    """What the command printed, on either stream if stdout is empty."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_OUTPUT_SETTINGS)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=timeout,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {timeout:.0f} s.") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout or done.stderr
