"""The manual's recipes, commands and tables hold for the code as it is."""

import re
import shlex
from pathlib import Path

import pytest

import toolkit
from conf.algorithm_keys import CommonOptions
from conf.compose import compose
from conf.keys import flatten, walk
from conf.schema import KEYS
from conf.shared_options import SharedOptions
from search.plan.graph_config import build_graph
from tests.support.shared import ROOT
from toolkit.inputs.defaults import with_defaults

GUIDE, GLOSSARY, RECIPES = (
    (ROOT / f"docs/{name}.md").read_text() for name in ("from-verl-or-trl", "glossary", "recipes")
)


def table(heading):
    section = GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]
    assert len(rows) > 2
    return rows[1:]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def commands(page, name):
    found = re.findall(rf"^python -m toolkit.{name} (.*)", page.replace("\\\n", ""), re.MULTILINE)
    assert found
    return list(map(shlex.split, found))


@pytest.fixture(scope="module")
def defaults():
    """Each key's value with GRPO, or else with PPO or DPO."""
    options = (*walk(CommonOptions, "algorithm."), *walk(SharedOptions, "algorithm."))
    values = {name: key.default for name, key in options}
    for name in ("dpo", "ppo", "grpo"):
        config = compose([f"algorithm={name}"])
        values |= config.by_key() | dict(flatten(config.algorithm, "algorithm."))
    return values


def test_every_key_in_the_tables_and_the_glossary_exists(defaults):
    ours = [row[0] for name in ("Batch sizes", "Keys") for row in table(name)]
    named = {each.partition("=")[0] for each in code_in(" ".join([*ours, GLOSSARY]))}
    sections = tuple({key.partition(".")[0] + "." for key in KEYS} | {"algorithm."})
    keys = {name for name in named if name.startswith(sections)}
    assert len(keys) > 50
    assert keys - defaults.keys() == set()


def test_the_table_of_defaults_has_ours_right(defaults):
    for key, here, *_ in table("Defaults that differ"):
        [key], stated = code_in(key), code_in(here)[0]
        assert stated == ("null" if defaults[key] is None else str(defaults[key])), key


def test_the_recipes_and_the_guides_commands_compose():
    for _, name, *keys in commands(RECIPES, "launch"):
        config = with_defaults(compose(keys, config_name=name))
        assert build_graph(config).name in ("grpo", "dapo")
        assert (config.cluster.hardware, config.cluster.devices_per_node) == ("h100", 8)
    for keys in commands(GUIDE, "launch"):
        assert compose(keys).train.passes == 15


@pytest.mark.soak
def test_each_way_to_name_an_algorithm_composes():
    for _, written, _ in table("Algorithms"):
        for keys in code_in(written):
            build_graph(with_defaults(compose(keys.split())))


@pytest.mark.soak
def test_the_names_in_trls_columns_are_trls():
    import transformers
    import trl

    files = [*Path(trl.__file__).parent.rglob("*.py")]
    files += [Path(transformers.__file__).with_name(n) for n in ("trainer.py", "training_args.py")]
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in files)))
    cells = [row[-1] for name in ("Batch sizes", "Keys", "Algorithms") for row in table(name)]
    assert set(re.findall(r"\w+", " ".join(code_in(" ".join(cells))))) - words == set()


@pytest.mark.soak
def test_the_recipes_cost_what_the_page_says():
    for arguments in commands(RECIPES, "plan"):
        row = re.search(rf"^\| \[`{arguments[1]}`.*", RECIPES, re.MULTILINE)[0].split("|")
        plan = toolkit.estimate(*arguments)
        assert plan.devices == int(row[3])
        assert plan.gpu_hours == pytest.approx(float(row[6].replace(",", "")), rel=0.02)
