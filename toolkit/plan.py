"""Searches or prices a plan, and submits nothing. It needs only each model's config.json.

  python -m toolkit.plan cluster=h100 cluster.nodes=4 profile=datasheet \\
      models.actor.path=llama-3.1-8b workload.prompt_tokens=1024 generation.max_new_tokens=1024

Several node counts, as in cluster.nodes=2,4,8, show time against cost. Lists such as
generation.slices=1,2,4 and generation.lag=0,1 show time against staleness.
"""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from conf.errors import InputError
from toolkit.terminal import cli

_SECTIONS = (
    *("algorithm", "seed", "plan", "profile", "json", "cache_dir", "search.", "workload."),
    *("cluster.nodes", "cluster.device", "cluster.hardware", "models.", "data.path"),
    *("generation.max_new_tokens", "generation.samples_per_prompt"),
    *("generation.slices", "generation.lag"),
    *("train.steps", "train.batch_size", "train.minibatches", "train.epochs"),
)
# The keys that take a list, each with an example.
_LISTS = {"cluster.nodes": "2,4,8", "generation.slices": "1,2,4", "generation.lag": "0,1"}


def main(argv: list[str]) -> int:
    parser = cli.config_parser("plan", __doc__, _SECTIONS)
    parser.add_argument("--save", type=Path, metavar="FILE.yaml", help="write the plan file")
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help="draw the timeline as .png, .svg or .pdf"
    )
    arguments = parser.parse_intermixed_args(argv)
    configs = [cli.config_from(arguments, each) for each in _combinations(arguments.overrides)]

    from toolkit.planning import command  # --help does without NumPy and rich.

    if len(configs) == 1:
        command.advise(configs[0], arguments.save, arguments.picture)
    elif arguments.save or arguments.picture:
        listed = " and ".join(listed_keys(arguments.overrides))
        raise InputError(f"--save and --picture take one plan: give {listed} one value.")
    else:
        command.compare(configs)
    return 0


def _combinations(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides for each combination of the listed values."""
    lists = listed_keys(overrides)
    others = [each for each in overrides if each.partition("=")[0] not in lists]
    choices = ([f"{key}={value}" for value in values] for key, values in lists.items())
    return [[*others, *chosen] for chosen in product(*choices)]


def listed_keys(overrides: Sequence[str]) -> dict[str, list[int]]:
    """The keys that are given a list, with its values in order. A key's last value counts."""
    given, lists = dict(each.partition("=")[::2] for each in overrides), {}
    for key, example in _LISTS.items():
        text = given.get(key, "").strip()
        if text.startswith("${") or not ("," in text or text.startswith("[")):
            continue
        values = text.removeprefix("[").removesuffix("]").split(",")
        if not all(re.fullmatch(r" *-?[0-9]+ *", value) for value in values):
            raise InputError(f"{key}={text} is not a list of whole numbers, as in {key}={example}.")
        lists[key] = sorted({int(value) for value in values})
    return lists


if __name__ == "__main__":
    cli.run(main)
