"""Write DIR/report.html for a run or a campaign, also while it goes on. The page opens offline.

  python -m toolkit.report runs/first

For a campaign it also brings results.csv up to date.
Exit status: 0 written, whatever the state of the run; 2 DIR is neither a run nor a campaign.
"""

from pathlib import Path

from toolkit import cli


def main(argv: list[str]) -> int:
    parser = cli.parser_for("report", __doc__)
    parser.add_argument("folder", metavar="DIR", help="the run_dir of a launch or a campaign")
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="write here, as for a read-only DIR"
    )
    arguments = parser.parse_args(argv)

    from toolkit.report.writing import write_report  # --help does without matplotlib.

    print(write_report(arguments.folder, arguments.output))
    return 0


if __name__ == "__main__":
    cli.run(main)
