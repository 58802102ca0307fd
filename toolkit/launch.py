"""Check the input, profile the devices, search a plan, and train.

  python -m toolkit.launch --config-name demo
  python -m toolkit.launch cluster=h100 cluster.nodes=2 models.actor.path=MODEL \\
      data.path=prompts.jsonl reward.fn=reward.py:score run_dir=runs/first
  python -m toolkit.launch --multirun train.lr=1e-6,3e-6 run_dir=runs/rates
  python -m toolkit.launch --resume runs/first train.steps=200

--resume goes on with a run, as the same command with the same run_dir does. A larger train.steps
extends a finished run, and from_checkpoint starts a new one from any kept step.
Exit status: 0 done, stopped on request or submitted; 1 a failed run; 2 bad input.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.log import log
from conf.schema import Config
from toolkit.terminal import cli


def main(argv: list[str]) -> int:
    parser = cli.config_parser("launch", __doc__)
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="one run for each combination of values such as a,b or range(1,4), in run_dir/N",
    )
    parser.add_argument(
        "--resume", metavar="RUN_DIR", help="go on with a run, from the config that it has stored"
    )
    arguments = parser.parse_intermixed_args(argv)
    configs = _configs(arguments)

    from toolkit.lifecycle import launcher, pipeline

    as_json, dry_run = configs[0].json, configs[0].dry_run
    with redirect_stdout(sys.stderr) if as_json or dry_run else nullcontext():
        if dry_run:
            results, status = list(map(pipeline.dry_run, configs)), 0
        elif arguments.multirun:
            results, status = _launch_sweep(configs)
        else:
            results, status = launcher.launch_all(configs)
    if as_json:
        print(json.dumps({"runs": results} if arguments.multirun else results[0]))
    elif dry_run:
        print("\n".join(result["script"] for result in results), end="")
    return status


def _configs(arguments: argparse.Namespace) -> list[Config]:
    given = {each.lstrip("+").partition("=")[0] for each in arguments.overrides}
    if arguments.resume is not None:
        return _stored_configs(arguments, given)
    configs = _compose_all(arguments, partial(cli.config_from, arguments))
    for config in (each for each in configs if each.from_checkpoint):
        from toolkit.lifecycle.fork import check_no_fallback

        named = "algorithm" in given or bool(arguments.config_name)
        check_no_fallback(config, names_algorithm=named)
    return configs


def _stored_configs(arguments: argparse.Namespace, given: set[str]) -> list[Config]:
    from toolkit.campaign.folders import single_run
    from toolkit.lifecycle.stored_launch import enter_workdir, resumed_config

    run = single_run(arguments.resume)
    if arguments.config_name:
        raise InputError(
            "--resume takes the run's own config, so leave out --config-name. KEY=VALUE changes a "
            "key."
        )
    if arguments.multirun and not {"from_checkpoint", "run_dir"} <= given:
        raise InputError(
            "--resume goes on with one run, so leave out --multirun. For a sweep of forks with "
            "its settings, also set from_checkpoint and a new run_dir."
        )
    compose = partial(resumed_config, arguments.resume, config_dirs=arguments.config_dir)
    configs = _compose_all(arguments, compose)
    enter_workdir(run)
    return configs


def _launch_sweep(configs: list[Config]) -> tuple[list[dict[str, Any]], int]:
    """Launches the runs, and then compares them as far as they have got."""
    from toolkit.campaign import display
    from toolkit.campaign.folders import current_ledger, many_runs, report_if_over
    from toolkit.lifecycle.launcher import launch_all
    from toolkit.run_folder.multirun import Multirun

    sweep = Multirun(Path(str(configs[0].run_dir)).parent)
    launched = launch_all(configs, sweep)
    # In the folder of a run or a campaign, the table and the report are that one's.
    if isinstance(many_runs(sweep.path), Multirun):
        ledger, _ = current_ledger(sweep)
        report_if_over(sweep, ledger)
        display.show_ending(sweep, ledger)
    return launched


def _compose_all(
    arguments: argparse.Namespace, compose: Callable[[list[str]], Config]
) -> list[Config]:
    """The config of the one run, or of each run of a sweep."""
    if not arguments.multirun:
        return [compose(arguments.overrides)]
    from toolkit.lifecycle.sweep import expand
    from toolkit.run_folder.run import new_run_dir

    cells = expand(arguments.overrides)
    configs = list(map(compose, cells))
    folder = configs[0].run_dir or new_run_dir("sweep")
    for number, overrides in enumerate(cells):
        varied = [each for each in overrides if each not in arguments.overrides]
        log.info(f"{folder}/{number}: {' '.join(varied)}")
    return [replace(each, run_dir=f"{folder}/{number}") for number, each in enumerate(configs)]


if __name__ == "__main__":
    cli.run(main)
