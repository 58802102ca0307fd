"""Reports, as headless Chromium shows them."""

import json
import shutil
from collections import defaultdict
from itertools import pairwise, product

import pytest

from conf.errors import InputError
from tests.support.campaigns import Trial, results
from tests.support.launches import lines, toolkit
from toolkit.campaign import comparison
from toolkit.campaign.ledger import Campaign
from toolkit.campaign.table import Row
from toolkit.planning.timeline import Span
from toolkit.report import step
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
