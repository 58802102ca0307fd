"""What `toolkit.plan` says of `generation.slices` and `generation.lag`."""

import json
import re

import pytest

from conf.compose import compose
from conf.errors import InputError
from conf.files import write_document
from tests.support.shared import some
from toolkit import plan as command
from toolkit.planning import history, selection

JOB = (
    *("cluster=h100", "cluster.devices_per_node=2", "profile=datasheet", "algorithm=grpo"),
    *("models.actor.path=llama-3.2-1b", "train.kl_coef=0", "train.minibatches=2"),
    *("workload.prompt_tokens=200", "workload.response_tokens=1000", "workload.response_spread=1"),
    *("train.batch_size=16", "train.steps=2", "generation.max_new_tokens=8000"),
)
# Training takes nearly all of this job's step.
SHORT = ("workload.prompt_tokens=2000", "workload.response_tokens=4", "generation.max_new_tokens=4")


@pytest.fixture
def plan(capsys, monkeypatch):
    # Tracing the layers takes seconds for each plan, and changes no time.
    monkeypatch.setattr(selection, "traced", lambda ranked: (selection.exactly(ranked), None))
    monkeypatch.setattr(selection.tracer, "child", lambda: None)

    def run(*arguments):
        assert command.main([*JOB, *map(str, arguments)]) == 0
        said = capsys.readouterr().out
        return json.loads(said) if "json=true" in arguments else said

    return run


def test_lists_give_a_row_for_each_combination_with_its_gain_on_as_many_nodes(plan):
    lists = ("generation.slices=4,1", "generation.lag=[0,1]", "cluster.nodes=1,2")
    rows = plan(*lists, "plan=split", "json=true")["sizes"]
    assert [(r["nodes"], r["slices"], r["lag"], r["max_staleness"]) for r in rows] == [
        (nodes, *rest) for nodes in (1, 2) for rest in ((1, 0, 0), (1, 1, 1), (4, 0, 3), (4, 1, 4))
    ]
    for row in rows:
        synchronous = rows[4 * (row["nodes"] - 1)]["step_seconds"]
        assert row["gain"] == pytest.approx(synchronous / row["step_seconds"])
        assert bool(row["own_generation_devices"]) == bool(row["lag"])
        assert ("actor_gen_anchor" in row["calls"]) == bool(row["max_staleness"])
    alone = plan("generation.slices=4", "generation.lag=1", "plan=split", "json=true")
    assert alone["step_seconds"] == rows[3]["step_seconds"]


@pytest.mark.soak
def test_the_synchronous_row_is_added_and_what_does_not_fit_is_a_row(plan):
    job = ("plan=heuristic", "generation.slices=2,4")
    said = plan(*job)
    assert re.search(r"1 +1 +0 +0 +[\d.]+ s +1.00× .* GB +shared", said)
    assert re.search(r"1 +4 +0 +3 +[\d.]+ s +(?!1\.0)[\d.]+× .* GB +shared", said)
    assert "Nothing was measured" in said
    assert [row["slices"] for row in plan(*job, "json=true")["sizes"]] == [2, 4]
    few = ("plan=split", "cluster.devices_per_node=1", "train.kl_coef=0.1", "cluster.nodes=1,3")
    assert re.search(r"1 +1 +1 +1 +does not fit", plan(*few, "generation.lag=0,1"))
    row = plan(*few, "generation.lag=0,1", "json=true")["sizes"][1]
    assert (row["nodes"], row["lag"], row["step_seconds"], row["gain"]) == (1, 1, None, None)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("generation.slices=1,two", "generation.slices=1,two is not a list of whole numbers"),
        ("generation.lag=0,,1", "as in generation.lag=0,1"),
        ("generation.lag=[]", "not a list of whole numbers"),
        ("cluster.nodes=1,2.5", "not a list of whole numbers"),
        ("generation.slices=0,2", "generation.slices.*at least 1"),
        ("generation.lag=-1,0", "generation.lag.*at least 0"),
        ("generation.slices=2,9000", "at most generation.max_new_tokens=8000"),
        ("algorithm=sft generation.lag=0,1", "sft generates nothing"),
        ("generation.lag=0,1 --save plan.yaml", "give generation.lag one value"),
    ],
)
def test_a_bad_list_is_refused_before_any_search(plan, monkeypatch, keys, said):
    monkeypatch.delattr(selection, "choose_plan")
    with pytest.raises(InputError, match=said):
        plan(*keys.split())


@pytest.mark.parametrize("kind", some(["search", "heuristic", "split", "file"], 0))
def test_the_advised_keys_give_the_step_that_the_line_names(plan, tmp_path, kind):
    if kind == "file":
        kind = tmp_path / "plan.yaml"
        kind.write_text("format: 1\ncalls: {actor_gen: {dp: 2}, actor_train: {tp: 2}}")
    [line] = [each for each in plan(f"plan={kind}").splitlines() if "Staleness" in each]
    pattern = r"would gain (\S+)×: with (\S+) (\S+) a step takes about (\S+) s, .* up to (\d) steps"
    gain, slices, lag, step, age = re.search(pattern, line).groups()
    stale = plan(f"plan={kind}", slices, lag, "json=true")
    assert stale["step_seconds"] == pytest.approx(float(step), rel=0.02)
    assert (stale["max_staleness"], stale["staleness_advice"]) == (int(age), None)
    own = plan(f"plan={kind}", "json=true")
    assert (own["max_staleness"], list(own["calls"])) == (0, ["actor_gen", "actor_train"])
    assert own["staleness_advice"]["gain"] == pytest.approx(float(gain), abs=0.01)
    assert own["step_seconds"] / stale["step_seconds"] == pytest.approx(float(gain), rel=0.02)


def test_where_the_line_says_that_staleness_would_not_pay_it_does_not(plan):
    assert "Staleness would not pay" in plan(*SHORT)
    rows = plan(*SHORT, "generation.slices=1,4", "generation.lag=0,1", "json=true")["sizes"]
    assert max(row["gain"] for row in rows) < 1.05
    assert "Staleness" not in plan("algorithm=sft", "plan=heuristic")


def test_a_stale_plan_shows_its_staleness_its_first_step_and_training_beside_generation(plan):
    keys = ("generation.slices=3", "generation.lag=2", "plan=split")
    said, found = plan(*keys), plan(*keys, "json=true")
    assert "generation.slices=3 generation.lag=2, tokens are up to 4 steps stale" in said
    assert "of its own" in said and "actor_gen_anchor" in said and "would" not in said
    rows = re.findall(r" ([A-Ca-c~.]{56}) ", said)
    assert len(rows) == 2 and any({*moment} == {"A", "C"} for moment in zip(*rows, strict=True))
    assert rows[0][0].isupper() or rows[1][0].isupper()
    catch_up = 4 * found["calls"]["actor_gen"]["seconds"]
    assert found["hours"] * 3600 == pytest.approx(2 * found["step_seconds"] + catch_up)


def test_every_staleness_is_planned_on_the_lengths_of_the_jobs_last_run(tmp_path):
    def config(*keys):
        return compose([f"cache_dir={tmp_path}", *keys])

    write_document(history._file(config()), {"response_deciles": [3.0] * 11})
    assert history.recall(config("generation.slices=4", "generation.lag=1")).response_deciles
    assert not history.recall(config("generation.temperature=0.5")).response_deciles


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ("workload.response_spread=0", "exactly 1,000 tokens"),
        ("generation.lag=1", "the lag may gain nothing"),
        ("generation.lag=1", "the first weights sample all of this run"),
    ],
)
def test_a_note_names_what_would_mislead(plan, keys, note):
    usual = ("plan=heuristic", "generation.slices=2")
    assert note in plan(*usual, keys) and note not in plan(*usual)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        *((f"generation.stop={v}", "list of quoted strings") for v in ("a", "</a>", "[</a>]")),
        ("generation.slices=1,4", "^generation.slices=1,4 has several values"),
        ("generation.staleness=2", "generation.lag and generation.slices"),
    ],
)
def test_a_launch_says_how_to_write_the_keys(key, advice):
    with pytest.raises(InputError, match=advice):
        compose([key])
