"""Run a grid of launches, and collect their results in run_dir/results.csv.

  python -m toolkit.campaign examples/campaigns/learning_rate.yaml
  python -m toolkit.campaign FILE.yaml cluster=h100 cluster.account=ACCOUNT max_gpu_hours=200

The file holds `run_dir`, `base` (launch keys for every cell) and `grid` (a key to its list of
values). The settings below go in the file or on the command line; any other KEY=VALUE is added
to `base`. The same command again does only what is missing. toolkit.status, toolkit.stop and
toolkit.report take the campaign's run_dir.
Exit status: 0 done or submitted; 1 a cell has failed; 2 bad input.
"""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from conf.keys import walk
from toolkit.campaign.file import Settings, read_campaign
from toolkit.terminal import cli
from toolkit.terminal.key_help import describe


def main(argv: list[str]) -> int:
    parser = cli.config_parser("campaign", __doc__, ())
    parser.usage = "%(prog)s [-h] [--config-dir DIR] [--config-name NAME] FILE.yaml [KEY=VALUE ...]"
    parser.epilog = f"settings, with their defaults:\n{describe(walk(Settings))}".replace("%", "%%")
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.overrides:
        parser.error("name the campaign's file")
    file, *overrides = arguments.overrides

    from toolkit.campaign import display, driver

    spec = read_campaign(Path(file), overrides, arguments.config_dir, arguments.config_name)
    with redirect_stdout(sys.stderr) if spec.settings.json else nullcontext():
        campaign, ledger = driver.carry_out(spec, argv)
    if spec.settings.json:
        print(json.dumps(display.summary(campaign, ledger)))
    asked_to_run = not (spec.settings.dry_run or spec.settings.stop)
    return ledger.exit_status if asked_to_run else 0


if __name__ == "__main__":
    cli.run(main)
