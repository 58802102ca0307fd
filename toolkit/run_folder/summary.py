"""What the commands print about a run."""

from dataclasses import asdict
from typing import Any

from runtime.control.drift import drift_warning
from toolkit.run_folder.best import best_step
from toolkit.run_folder.health import learning_warnings
from toolkit.run_folder.metrics import Line, read_journal, series
from toolkit.run_folder.run import Run
from toolkit.run_folder.state import RunState
from toolkit.run_folder.status import RunStatus
from toolkit.terminal.text import spell_seconds


def summary(run: Run, status: RunStatus) -> dict[str, Any]:
    """What `json=true` prints."""
    metrics = run.read_metrics()
    first, last = (metrics[0], metrics[-1]) if metrics else ({}, {})
    state = RunState(run)
    exported = status.state == "finished" and state.export_step == status.step
    best = best_step(state)[0]
    return {
        **asdict(status),
        "best_step": best and best.step,
        "best_value": best and best.value,
        "first_reward": first.get("reward"),
        "last_reward": last.get("reward"),
        "first_loss": first.get("loss"),
        "last_loss": last.get("loss"),
        "kernel_warnings": run.kernel_warnings(),
        "notes": notes_on(run, metrics),
        "learning_warnings": learning_warnings(state.config, metrics, run.comparable_evaluations()),
        "export": {
            path.parent.name: str(path.parent)
            for path in sorted(run.export.glob("[!.]*/*config.json"))
            if exported
        },
    }


def notes_on(run: Run, metrics: list[dict[str, Any]]) -> list[str]:
    """What a reader of the run's results should know: changes on the way, and what went amiss."""
    notes = [f"After step {n['step']}: {n.get('change')}" for n in read_journal(run.changes)]
    skips = (any(v for k, v in line.items() if k.endswith("skipped_updates")) for line in metrics)
    if count := sum(skips):
        notes.append(
            f"Updates were skipped in {count} of {len(metrics)} steps: a gradient was not finite, "
            "or every sample was invalid, dropped or masked."
        )
    return [*notes, *filter(None, [drift_warning(metrics)])]


def describe(run: Run, status: RunStatus) -> str:
    facts, config = summary(run, status), (state := RunState(run)).config
    steps = f" at step {status.step} of {status.steps}" if status.steps else ""
    rows = [("run", status.run_dir), ("state", status.state + steps)]
    if status.job:
        rows.append(("job", _job_text(status)))
    if not status.ended and status.seconds_left:
        rows.append(("time left", f"about {spell_seconds(status.seconds_left)} of training"))
    if status.checkpoint_step:
        rows.append(("checkpoint", f"step {status.checkpoint_step}"))
    if config and config.checkpoint.keep_best and config.train.steps:
        rows.append(("best", best_step(state)[1].removesuffix(".")))
    if config and config.from_checkpoint:
        rows.append(("fork of", config.from_checkpoint))
    trend = "{first:.4g} at the first step, {last:.4g} at the last"
    rows += _trend(list(read_journal(run.metrics)), "{name}", trend)
    rows += _held_out(run)
    rows += [("kernels", warning) for warning in facts["kernel_warnings"]]
    rows += [("note", note) for note in (*facts["notes"], *facts["learning_warnings"].values())]
    rows += [("export", path) for path in facts["export"].values()]
    if status.ended and run.report.exists():
        rows.append(("report", str(run.report)))
    if status.state == "failed":
        rows.append(("logs", str(run.logs)))
        rows += [("resume", run.resume_command)] if config and not state.lost else []
    lines = [f"{name:<12}{text}" for name, text in rows]
    if status.ended:
        lines += filter(None, [status.details.rstrip(), status.message])
    elif status.message:
        lines.append(f"{'last event':<12}{status.message}")
    if status.state in ("stopped", "cancelled"):
        again = run.resume_command if config else "the same launch command, with this run_dir"
        lines.append(f"Go on with: {again}")
    return "\n".join(lines)


def _held_out(run: Run) -> list[tuple[str, str]]:
    """The trend; or of a single evaluation, the main scores, also of each set and source."""
    if len(lines := run.comparable_evaluations()) != 1:
        anew = lines and run.comparable_from(lines[0]["step"])
        start = f"step {lines[0]['step']}" if anew else "first"
        return _trend(lines, "held-out", "{name} {first:.4g} at " + start + ", {last:.4g} at last")
    [line], rows = lines, []
    passes = [name for name in line if name.startswith("pass@")]
    names = dict.fromkeys(["reward", *passes[:1], *passes[-1:], "loss", "accuracy"])
    for prefix in (
        n.removesuffix("response_length") for n in line if n.endswith("response_length")
    ):
        scores = [f"{n} {line[prefix + n]:.4g}" for n in names if line.get(prefix + n) is not None]
        if scores:
            rows.append(("held-out", "  ".join(filter(None, [prefix.removesuffix("/"), *scores]))))
    return rows


def _trend(lines: list[Line], label: str, text: str) -> list[tuple[str, str]]:
    """A row on the reward, or else on the loss."""
    for name in ("reward", "loss"):
        if values := list(series(lines, name).values()):
            figures = {"name": name, "first": values[0], "last": values[-1]}
            return [(label.format(**figures), text.format(**figures))]
    return []


def _job_text(status: RunStatus) -> str:
    notes = [
        status.job_state,
        status.reason and f"waiting for {status.reason}",
        status.expected_start and f"expected to start at {status.expected_start}",
        status.job_seconds_left and f"{spell_seconds(status.job_seconds_left)} to its time limit",
    ]
    return ", ".join(str(note) for note in [status.job, *notes] if note)
