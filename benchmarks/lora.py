"""The SmolLM2 example with LoRA beside full training: held-out score, step time, memory and disk.

    python -m benchmarks.lora [KEY=VALUE ...] 2> runs.log

Each is a whole launch, with its own profile and searched plan. On a CPU, memory is the peak of the
fullest rank's process; runtime.count_tensors=true gives its live tensors instead, and slows it.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import toolkit

_EXAMPLE = ("--config-dir", "examples/short_definitions", "--config-name")
_CONFIGS = {"full": "definitions", "LoRA": "definitions_lora"}


def measure(config: str, keys: list[str]) -> dict[str, str]:
    with TemporaryDirectory() as folder:
        run = toolkit.run(*_EXAMPLE, config, f"run_dir={folder}/run", *keys)
        if run.state != "finished":
            raise SystemExit(f"{config}: {run.message}")
        saved = Path(run.run_dir, f"checkpoints/step-{run.step}")
        size = sum(path.stat().st_size for path in saved.iterdir())
    steps = run.metrics[1:] or run.metrics  # The first one warms up.
    return {
        "held-out score": " → ".join(f"{line['reward']:.0%}" for line in run.evaluations),
        "median step": f"{median(line['step_seconds'] for line in steps):.2f} s",
        "predicted": f"{steps[-1]['predicted_step_seconds']:.2f} s",
        "of it training": f"{median(line['seconds/actor_train'] for line in steps):.2f} s",
        "answers": f"{median(line['response_length'] for line in steps):.1f} tokens",
        "peak memory": f"{max(line['peak_memory_gb'] for line in run.metrics):.2f} GB",
        "checkpoint": f"{size / 1e6:,.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="further config keys, for both runs")
    keys = parser.parse_args().keys
    rows = {name: measure(config, keys) for name, config in _CONFIGS.items()}
    print(" | ".join(["run", *rows["full"]]))
    for name, cells in rows.items():
        print(" | ".join([name, *cells.values()]))


if __name__ == "__main__":
    main()
