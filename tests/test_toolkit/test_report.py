"""Reports, as headless Chromium shows them."""

import json
import re
import shutil
from collections import defaultdict
from itertools import pairwise, product

import pytest

from conf.errors import InputError
from tests.support.campaigns import Trial, logged_run, results, write_lines
from tests.support.launches import lines, toolkit
from toolkit.campaign import comparison
from toolkit.campaign.ledger import Campaign
from toolkit.campaign.table import Row
from toolkit.planning.timeline import Span
from toolkit.report import run_charts, step
from toolkit.report.__main__ import write_report
from toolkit.run_folder.run import Outcome, Run

MARKUP = '</td></pre><script>document.title="ran"</script><img src="missing.png"> $x_{$ &amp; 漢'
PLAN = """format: 1
calls:
  actor_gen:   {first_device: 0, dp: 2}
  ref_inf:     {first_device: 1}
  actor_train: {first_device: 0, pp: 2}
"""


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """One cell that really trains, on two devices."""
    trial = Trial(folder := tmp_path_factory.mktemp("report"))
    (folder / "plan.yaml").write_text(PLAN)
    trial.base = [
        *("algorithm=grpo", "profile=datasheet", f"plan={folder}/plan.yaml", "train.steps=4"),
        *("cluster.devices_per_node=2", "generation.max_new_tokens=6", "train.batch_size=2"),
    ]
    assert trial.write({"seed": [0]}).run() == 0
    return trial.path


@pytest.fixture
def run(campaign, tmp_path):
    return Run(shutil.copytree(campaign / results(campaign)[0]["folder"], tmp_path / "run"))


@pytest.fixture(scope="module")
def show():
    """Opens a page, which must load cleanly, run no script and ask for nothing else."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, timeout=180_000)

        def show(path):
            # Without the page's own policy, which would hide a failure to escape.
            page, faults = browser.new_page(bypass_csp=True), []
            page.on("console", lambda message: faults.append(message.text))
            page.on("pageerror", faults.append)
            page.on("request", lambda request: faults.append(request.url))
            page.goto(path.as_uri(), timeout=180_000)
            assert [each for each in faults if not str(each).startswith("data:")] == [path.as_uri()]
            assert page.locator("script").count() == 0
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield show
        browser.close()


def test_a_run_ends_with_its_report_and_its_row(campaign, run, show):
    page = show(run.path / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Learning",
        "Training samples",
        "Speed",
        "Memory",
        "Configuration",
    ]
    assert page.inner_text("#verdict").startswith("The step is bound by")
    assert "reallocate actor" in page.inner_text("body")
    middle = sorted(line["step_seconds"] for line in lines(run.metrics)[1:])[1]
    assert float(results(campaign)[0]["step_seconds"]) == middle


def test_markup_stays_text_in_a_failed_run_whose_last_lines_are_half_written(run, show):
    sample = {"step": 4, "prompt": MARKUP, "completion": MARKUP, "reward": None}
    run.samples.write_bytes(json.dumps(sample).encode() + b'\n{"step": 5, "prompt": "\xe6\xbc')
    run.metrics.write_text(run.metrics.read_text() + '{"step": 5, "step_sec')
    run.trace.unlink()
    run.save_outcome(Outcome(state="failed", message=MARKUP, details=MARKUP))
    page = show(write_report(run.path))
    assert page.locator(".samples td").all_inner_texts() == [MARKUP, MARKUP, "–"]
    assert page.inner_text(".callout.bad .text") == MARKUP
    assert page.inner_text("h1") == "run failed"
    assert page.inner_text("#verdict").startswith("Predicted")
    assert "step 4 of 4" in page.inner_text("body")


def test_a_samples_control_characters_are_shown_as_their_pictures(tmp_path):
    run = logged_run(tmp_path, {}, [{"reward": 1}])
    write_lines(run.samples, [{"step": 1, "prompt": "a\0b", "completion": "\x1b[0m\tc\n\0"}])
    page = write_report(run.path).read_text()
    assert "\0" not in page and ">a␀b<" in page and ">␛[0m\tc\n␀<" in page


@pytest.mark.parametrize(
    ("absent", "says"),
    [
        (["metrics", "samples", "trace"], "No step has finished"),
        (["metrics", "samples", "trace", "plan", "config", "profile"], "no plan yet"),
    ],
)
def test_a_run_that_has_not_begun_has_a_report(run, absent, says):
    for name in absent:
        getattr(run, name).unlink()
    assert says in write_report(run.path).read_text()


def evaluation(step, reward):
    own = {"reward": reward, "pass@1": reward / 2, "pass@4": reward, "reward/judge/accuracy": 0.5}
    sets = {f"{name}/{k}": v / 2 for name in (MARKUP, "math/openai/gsm8k") for k, v in own.items()}
    return {"step": step, **own, **sets}


def test_a_runs_page_leads_with_warnings_and_shows_its_own_metrics_sets_and_answers(
    tmp_path, show, monkeypatch
):
    drawn, draw = [], run_charts._draw
    monkeypatch.setattr(run_charts, "_draw", lambda a, p: drawn.append(p.title) or draw(a, p))
    same = {"no_spread_share": 1, "invalid_rewards": 2, "cut_off_share": 0.5}
    metrics = [{"reward": n / 8, "reward/judge/tries": n, MARKUP: -n, **same} for n in range(6)]
    run = logged_run(tmp_path, {}, metrics, map(evaluation, (0, 3, 6), (0.2, 0.8, 0.4)))
    run.note_changes(2, ["changed train.lr"])
    answer = {"step": 6, "prompt": "System. Why?", "completion": "So.", "reward": 3}
    more = {"question": MARKUP, "scores": {MARKUP: 1, "judge": None}, "set": "math", "row": 0}
    write_lines(run.eval_samples, [answer | more] * 9)
    write_lines(run.samples, [answer | {"prompt": "x" * 9000 + "Why?", "verdict": MARKUP}])

    page = show(write_report(run.path))
    warned = [text.partition(".")[0] for text in page.locator(".warning").all_inner_texts()]
    assert warned == [
        *("Score fell", "Flat rewards", "Invalid rewards", "Cut-off answers"),
        "After step 2: changed train",
    ]
    assert page.locator("#scores b").all_inner_texts() == ["0.4", "0.8", "0.2", "0.4", "0.625"]
    assert drawn == ["reward", MARKUP, "reward/judge/tries", "pass@k", MARKUP, "math/openai/gsm8k"]
    assert page.locator("#held-out td:first-child").all_inner_texts() == [
        "all rows",
        MARKUP,
        "math/openai/gsm8k",
    ]
    assert page.locator("#held-out tr").last.locator("td").nth(1).inner_text() == "0.1 → 0.2"
    held_out, training = page.locator(".samples").all()
    assert held_out.locator("th").all_inner_texts() == [
        "question",
        "answer",
        MARKUP,
        "judge",
        "reward",
    ]
    question, *answers = held_out.locator("td").all_inner_texts()
    assert question.startswith(MARKUP) and answers == ["So.", "1", "–", "3"] * 4
    assert training.locator(".text").first.inner_text() == "…" + "x" * 396 + "Why?"
    assert f"verdict: {MARKUP}" in training.inner_text()


TOOLS = {"generation": {"tools": ["tools.py:add"]}}


def turn(content, *calls, **more):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    more |= (
        {"tool_calls": [{"type": "function", "function": f} for f in functions]} if calls else {}
    )
    return {"role": "assistant", "content": content, **more}


def result(name, content):
    return {"role": "tool", "name": name, "content": content}


def episode(messages, errors=()):
    line = {"step": 1, "prompt": "Why?", "completion": "The whole text."}
    return line | {"messages": messages, "tool_errors": errors}


def test_an_answer_that_called_tools_is_shown_turn_by_turn(tmp_path, show):
    run = logged_run(tmp_path, TOOLS, [{"reward": 1}], [{"step": 1, "reward": 1}])
    calls = ("add", {"a": 1, "b": [2, "3"]}), (MARKUP, {MARKUP: f"x\n  {MARKUP}"})
    messages = [
        turn("", *calls, reasoning_content=MARKUP),
        *(result("add", MARKUP), result(MARKUP, "No such tool.")),
        *(turn("Once more.", ("add", {})), result("add", "6"), turn(MARKUP)),
    ]
    for path in (run.samples, run.eval_samples):
        write_lines(path, [episode(messages, [2]) | {"verdict": "fine"}])
    held_out, training = show(write_report(run.path)).locator(".samples").all()
    for table in (held_out, training):
        kinds, texts = (table.locator(f"li > {tag}").all_inner_texts() for tag in ("span", "div"))
        assert list(zip(kinds, map(str.strip, texts), strict=True)) == [
            ("reasoning", MARKUP),
            ("call", 'add\na: 1\nb: [2, "3"]'),
            ("call", f"{MARKUP}\n{MARKUP}: x\n  {MARKUP}"),
            ("result", f"add {MARKUP}"),
            ("error", f"{MARKUP} No such tool."),
            *(("assistant", "Once more."), ("call", "add"), ("result", "add 6")),
            ("assistant", MARKUP),
        ]
        assert table.locator(".soft").all_inner_texts() == ["verdict: fine"]


@pytest.mark.parametrize(("rounds", "says"), [(1, "99,010 characters"), (50, "111 turns, calls")])
def test_long_results_and_conversations_keep_their_ends_and_leave_the_page_small(
    tmp_path, rounds, says
):
    run, long = logged_run(tmp_path, TOOLS, [{"reward": 1}]), f"BEGIN{'x' * 100_000}FINIS"
    empty = write_report(run.path).stat().st_size
    called = [turn("y" * 5000, ("z" * 5000, {"code": "y" * 5000})), result("add", long)]
    write_lines(run.samples, [episode([*called * rounds, turn("It is 42.")])])
    page = write_report(run.path).read_text()
    assert len(page) - empty < 16_000
    assert all(text in page for text in ("BEGINx", "xFINIS", says, ">It is 42.<"))


@pytest.mark.parametrize("keys", [{}, TOOLS], ids=["no tools", "tools since a later step"])
def test_a_logged_column_that_has_the_name_of_a_conversations_field_stays_a_column(tmp_path, keys):
    odd = [3, None, "text", {"role": "tool"}, [], [1], [[]], [{}], [{"role": "user"}]]
    odd += [[turn("", tool_calls=calls)] for calls in (1, "ab", [{}], [{"function": []}])]
    samples = [episode(each) for each in odd] + [episode([turn("A")], each) for each in (1, "a")]
    samples += [episode([turn("A judge's answer.")])] * (not keys)
    write_lines((run := logged_run(tmp_path, keys, [{"reward": 1}])).samples, samples)
    page = write_report(run.path).read_text()
    for text in (">The whole text.<", ">messages: ", ">tool_errors: "):
        assert page.count(text) == len(samples)


def test_tools_are_charted_under_learning_and_their_time_under_speed(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(run_charts, "curves", drawn.append)
    names = ("tool_calls", "tool_errors", "tool_seconds", "longest_tool_seconds", "step_seconds")
    metrics = [dict.fromkeys((*names, "reward"), n) | {"tool_overflow_share": 0} for n in (1, 2, 3)]
    page = write_report(logged_run(tmp_path / "with", TOOLS, metrics).path).read_text()
    assert "tool_overflow_share" not in page
    write_report(logged_run(tmp_path / "without", {}, [{"step_seconds": 1}] * 3).path)
    assert [[panel.title for panel in panels] for panels in drawn] == [
        ["tool_calls", "tool_errors"],
        ["step_seconds", "tool_seconds"],
        ["step_seconds"],
    ]
    assert drawn[1][1].lines == {name: {2: 2, 3: 3} for name in ("mean", "longest")}


@pytest.mark.parametrize(
    ("metrics", "evaluations", "sections"),
    [
        ([{"loss": 2.0}, {"loss": 1.0}], [], ["Learning", "Speed"]),
        ([], [evaluation(0, 0.5)], ["Held-out evaluation"]),
    ],
    ids=["sft", "evaluation only"],
)
def test_empty_sections_do_not_appear(tmp_path, metrics, evaluations, sections):
    keys = {"eval": {"path": "letters" if evaluations else None}}
    page = write_report(logged_run(tmp_path, keys, metrics, evaluations).path).read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [*sections, "Configuration"]
    assert ("has no held-out data" in page) == (not evaluations)


def test_a_sweeps_page_names_the_best_group_and_what_its_means_leave_out(tmp_path, show):
    for number, (seed, prompt) in enumerate(product((0, 1), ("plain", MARKUP))):
        reward = 0.2 + seed / 50 + (prompt == MARKUP) / 2
        keys = {"seed": seed, "data": {"system_prompt": prompt}}
        evaluations = [{"step": 0, "reward": 0}, {"step": 1, "reward": reward}]
        metrics = [] if number == 2 else [{"reward": 0}]
        logged_run(tmp_path / str(number), keys, metrics, evaluations, finished=bool(metrics))
    page = show(write_report(tmp_path))
    assert page.inner_text(".verdict b") == f"Best: data.system_prompt={MARKUP}"
    best, other = (
        row.locator("td").all_inner_texts() for row in page.locator(".groups tr").all()[1:]
    )
    assert best[1:] == [MARKUP, "0.71 ± 0.014", "0.71 ± 0.014", "2", ""]
    assert other[1:] == ["plain", "0.2", "0.2", "1", "1 failed"]
    assert "It broke." in page.inner_text(".callout.bad")


def test_any_other_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="no run and no campaign"):
        write_report(tmp_path)


def invented_rows():
    """The search is 1.5 times as fast on one device, and 6 times on two."""
    grid = list(product([1, 2], ["search", "heuristic"]))
    for (cell, (devices, plan)), (repeat, noise) in product(
        enumerate(grid), enumerate([0.9, 1, 2])
    ):
        seconds = noise * (6 if plan == "heuristic" else 4 / devices**2)
        yield Row(
            cell=cell + 1,
            repeat=repeat + 1,
            values={"size": f"{devices} devices", "plan": plan, "note": MARKUP},
            state="finished",
            step_seconds=seconds,
            predicted_step_seconds=1.1 * seconds / noise,
            tokens_per_second=100 / seconds,
            device_count=devices,
            plan_source=plan,
        )


def test_cells_are_compared_with_their_own_kind():
    cells = comparison.timed_cells(invented_rows())
    assert [each.measured for each in comparison.speedups(cells)] == [1.5, 6]
    assert [cell.spread for cell in cells] == pytest.approx([1.1] * 4)
    lines = comparison.scaling(cells).values()
    assert [[cell.first.cell for cell in line] for line in lines] == [[1, 3], [2, 4]]


def test_a_campaigns_report_has_its_charts_and_its_failures(tmp_path, show):
    rows = list(invented_rows())
    rows.append(Row(cell=5, repeat=1, values=rows[0].values, state="failed", reason=MARKUP))
    with Campaign(tmp_path).editing() as ledger:
        ledger.adopt({f"run-{number}": row for number, row in enumerate(rows)}, None)
    assert toolkit("report", tmp_path).stdout.strip() == str(tmp_path / "report.html")
    page = show(tmp_path / "report.html")
    assert page.locator("img").count() == 4
    assert page.locator(".tile b").all_inner_texts() == ["3.00×", "10%", "110%", "0"]
    assert MARKUP in page.inner_text(".callout.bad")
    assert page.locator("#cells tr").count() == 6
    assert page.locator(".verdict").count() == 0


def test_what_bounds_a_step_is_on_its_longest_chain():
    spans = [
        Span("gen", "call", (0, 1), 0, 2),
        Span("ref", "call", (0,), 2, 1),
        Span("judge", "call", (), 2, 5),
        Span("move", "reallocate", (0, 1), 2.5, 1),
        Span("train", "call", (0, 1), 7, 3),
    ]
    assert step.verdict(spans) == (
        "The step is bound by judge, on the host: it takes 50% of the longest chain of actions "
        "(gen → judge → train)."
    )
    assert vars(step.usage(spans, 2, 10)) == pytest.approx(
        {"calls": 11 / 20, "moving": 1.5 / 20, "idle": 7.5 / 20}
    )


def test_the_trace_is_in_chromes_format_and_no_threads_slices_overlap(run):
    """Perfetto drops a slice that overlaps another on its thread without nesting in it."""
    events, threads = json.loads(run.trace.read_text())["traceEvents"], defaultdict(list)
    assert {event["ph"] for event in events} == {"M", "X"}
    for event in (event for event in events if event["ph"] == "X"):
        assert all(
            type(event[key]) is int and event[key] >= 0 for key in ("pid", "tid", "ts", "dur")
        )
        assert event["tid"] > 0  # Perfetto takes thread 0 of all processes for one.
        threads[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"} == threads.keys()
    assert all(a[1] <= b[0] for slices in threads.values() for a, b in pairwise(sorted(slices)))
