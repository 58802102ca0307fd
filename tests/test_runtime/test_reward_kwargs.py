"""`reward.kwargs`, and reward functions on a list of data sets."""

from contextlib import closing

import pytest

from conf.errors import InputError
from tests.support.data import Workspace, save_rows
from tests.support.rewards import pool_of
from toolkit.inputs.check import check_inputs

FUNCTIONS = """
def scaled(completions, scale, **columns):
    return [scale] * len(completions)

def compute_score(solution_str, offset=0, seen=None):
    seen.append(solution_str)
    return offset + len(seen)

def loose(completions, **kwargs):
    return [kwargs["bonus"]] * len(completions)

def plain(completions):
    return [1] * len(completions)

def doubled(completions, level):
    return [2 * each for each in level]
"""
ROWS = [{"prompt": "the cat", "answer": "4", "Hard Level": 1}]


@pytest.fixture
def space(tmp_path):
    (tmp_path / "own.py").write_text(FUNCTIONS)
    return Workspace(tmp_path)


def check(space, names, **kwargs):
    functions = [name if name == "gsm8k" else f"{space.folder}/own.py:{name}" for name in names]
    return space.check("grpo", ROWS, reward__fn=functions, reward__kwargs=kwargs)


def check_list(space, rows):
    files = [str(save_rows(space.folder / f"{name}.jsonl", [row])) for name, row in rows.items()]
    function = f"{space.folder}/own.py:doubled"
    return check_inputs(space.config("grpo", data__path=files, reward__fn=function))


def test_each_function_gets_a_copy_of_the_arguments_that_it_takes(space, caplog):
    names = ["scaled", "compute_score", "loose", "plain"]
    checked = check(space, names, scale=1000, offset=100, seen=[], bonus=10)
    assert "reward.kwargs.bonus is named by no function" in caplog.text
    with closing(pool_of(checked.config, checked.inputs)) as pool:
        rewards = pool.score(checked.inputs.data, [0, 0], [[7], [8]])[0]
    assert list(rewards) == [1000 + 101 + 10 + 1] * 2


@pytest.mark.parametrize(
    ("names", "kwargs", "message"),
    [
        (["plain", "gsm8k"], {"scale": 1}, "reward.kwargs.scale is taken by no function"),
        (["scaled"], {"scael": 1}, "Did you mean scale?"),
        (["loose"], {"hard_level": 1}, "collides with the column 'Hard Level' of data.path"),
        (["plain"], {"completions": 1}, "an argument that Reshard passes itself"),
        (["scaled"], {}, "set reward.kwargs.scale"),
    ],
)
def test_an_argument_that_cannot_arrive_is_refused(space, names, kwargs, message):
    with pytest.raises(InputError) as caught:
        check(space, names, **kwargs)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_entries_may_spell_a_column_in_different_ways(space):
    rows = {"first": {"prompt": "a", "level": 1}, "second": {"question": "b", "Level": 2}}
    checked = check_list(space, rows)
    with closing(pool_of(checked.config, checked.inputs)) as pool:
        assert list(pool.score(checked.inputs.data, [0, 1], [[7], [8]])[0]) == [2, 4]


def test_a_function_is_tried_on_each_entry_of_a_list(space):
    rows = {"first": {"prompt": "a", "level": 1}, "second": {"question": "b"}}
    with pytest.raises(InputError, match=r"doubled failed on .* second\.jsonl line 1: TypeError"):
        check_list(space, rows)
