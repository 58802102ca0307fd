"""Write DIR/report.html for a run, a campaign or a sweep, also while it goes on. It opens offline.

  python -m toolkit.report runs/first

For a campaign or a sweep it also brings results.csv up to date.
Exit status: 0 written, whatever the state of the run; 2 DIR holds none of these.
"""

from pathlib import Path

from conf.errors import InputError
from toolkit.terminal import cli


def main(argv: list[str]) -> int:
    parser = cli.parser_for("report", __doc__)
    parser.add_argument(
        "folder", metavar="DIR", help="the run_dir of a launch, a sweep or a campaign"
    )
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="write here, as for a read-only DIR"
    )
    arguments = parser.parse_args(argv)
    print(write_report(arguments.folder, arguments.output))
    return 0


def write_report(folder: Path | str, output: Path | None = None) -> Path:
    # Imported late: --help does without matplotlib.
    from toolkit.campaign.folders import many_runs
    from toolkit.campaign.page import write_campaign_report
    from toolkit.report.run_page import write_run_report
    from toolkit.run_folder.run import Run

    if runs := many_runs(folder):
        return write_campaign_report(runs, output)
    if not (run := Run(folder)).is_launched():
        raise InputError(
            f"{folder} holds no run and no campaign. Give the run_dir of one, or of a sweep."
        )
    return write_run_report(run, output)


if __name__ == "__main__":
    cli.run(main)
