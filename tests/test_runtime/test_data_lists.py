"""Lists of data sets in `data.path` and `eval.path`, and the weights that they are drawn by."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conf.errors import InputError
from runtime.data.entries import short_names
from runtime.data.order import RowOrder
from runtime.data.rows import Rows
from search.costs.datasheet import datasheet
from tests.support.data import Workspace, chat, save_rows
from toolkit.inputs.check import check_inputs, data_lengths
from toolkit.planning.selection import build_problem


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def files(tmp_path):
    """Short rows in a table, and long conversations with other columns in JSON Lines."""
    table = tmp_path / "sums.csv"
    table.write_text("question,answer\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(8)))
    talks = [
        {"messages": chat("the cat " * 20 + str(n), "yes"), "data_source": "x"} for n in (1, 2)
    ]
    return [str(table), str(save_rows(tmp_path / "talks.jsonl", talks))]


def check(space, path, **keys):
    return check_inputs(space.config("sft", data__path=path, **keys))


def contents(rows):
    return [
        [part.tolist() for part in (rows.prompt(n), rows.response(n, 0), rows.response_mask(n, 0))]
        + [rows.record(n)]
        for n in range(len(rows))
    ]


def test_a_list_holds_the_rows_that_each_entry_gives_alone(space, files):
    rows = Rows(check(space, files).inputs.data)
    alone = [row for each in files for row in contents(Rows(check(space, each).inputs.data))]
    assert contents(rows) == alone
    assert rows.summary.parts == {"sums": 8, "talks": 2}
    assert [rows.part_name(n) for n in (0, 7, 8)] == ["sums", "sums", "talks"]
    assert [rows.record(n).data_source for n in (7, 8)] == [None, "x"]
    assert rows.record(9).place == "talks.jsonl line 2"
    assert sorted(rows.for_step(10, 0, 1, True)) == list(range(10))


def test_a_list_of_one_is_the_same_run_as_its_entry(space, files):
    assert check(space, files[:1], data__weights=[3]) == check(space, files[0])


def test_max_rows_holds_for_each_held_out_set(space, files):
    checked = check(space, files, data__weights=[1, 0], eval__path=files, eval__max_rows=3)
    summary = Rows(checked.inputs.eval_data).summary
    assert (summary.parts, summary.weights) == ({"sums": 3, "talks": 2}, [])


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["/d/gsm8k/test.parquet", "/d/math/test.parquet"], ["gsm8k_test", "math_test"]),
        (["/d/aime.jsonl.gz", "/d/train-*.parquet"], ["aime", "train"]),
        (["/d/a.csv", "/d/a.json"], ["a_1", "a_2"]),
        (["hf:o/mmlu:law:test", "hf:o/mmlu:art:test"], ["mmlu_law_test", "mmlu_art_test"]),
        (["hf:openai/gsm8k:main:test", "letters"], ["gsm8k", "letters"]),
    ],
)
def test_each_entry_gets_a_short_name_of_its_own(entries, names):
    assert short_names("eval.path", entries) == names


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([0, 0.01, 0.3, 1, 7])), min_size=2
    ).filter(lambda sets: len(sets) < 6 and any(weight for _, weight in sets)),
    st.integers(0, 199),
)
def test_each_set_has_its_share_at_any_time_and_repeats_no_row_before_its_end(sets, resumed_at):
    sizes, weights = zip(*sets, strict=True)
    drawn = RowOrder(sizes, weights).rows(0, 200, 5, True)
    assert (RowOrder(sizes, weights).rows(resumed_at, 200, 5, True) == drawn[resumed_at:]).all()
    for entry, (size, weight) in enumerate(sets):
        own = np.searchsorted(np.cumsum(sizes), drawn, side="right") == entry
        due = np.arange(1, 201) * weight / sum(weights)
        assert np.abs(own.cumsum() - due).max() <= (len(sets) / 2 if weight else 0)
        for start in range(0, own.sum(), size):
            epoch = drawn[own][start : start + size]
            assert len(set(epoch)) == len(epoch)


@pytest.mark.parametrize("held_out", [False, True])
def test_the_planner_sees_the_lengths_that_the_weights_give(space, files, held_out):
    checked = check(space, files, data__weights=[1, 3], eval__path=files[0] if held_out else None)
    config, rows = checked.config, data_lengths(checked.inputs)
    problem = build_problem(config, checked.graph, checked.specs, datasheet(config), rows)
    short, long = rows.prompt_lengths[:8].mean(), rows.prompt_lengths[8:].mean()
    assert problem.prompts.mean == pytest.approx((short + 3 * long) / 4, rel=0.03)


@pytest.mark.parametrize(
    ("path", "weights", "message"),
    [
        (["a.csv", "b.csv"], [1], "a number for each of the 2 entries"),
        (["a.csv", "b.csv"], [1, -1], "no negative number"),
        (["a.csv", "b.csv"], [0, 0], "at least one above 0"),
        (["a.csv", "b.csv"], [1, float("nan")], "a finite number"),
        ("a.csv", [1, 2], "needs a list in data.path"),
        (["a.csv", ["b.csv"]], [], r"data.path\[1\] must be text"),
        (["a.csv", "synthetic"], [], "mix with no other data"),
        (["letters", "b.csv"], [], "b.csv: there is no such file"),
    ],
)
def test_a_bad_list_is_refused_in_a_line(space, path, weights, message):
    with pytest.raises(InputError, match=message) as caught:
        check(space, path, data__weights=weights)
    assert "\n" not in str(caught.value)
