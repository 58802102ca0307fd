"""The last release's own code beside today's. BASELINE=COMMIT compares with another commit."""

import csv
import os
import subprocess

import pytest
from safetensors.torch import load_file

from tests.support import models
from tests.support.data import save_rows
from tests.support.launches import launch, lines, toolkit
from tests.support.runs import difference
from tests.support.shared import ROOT

pytestmark = pytest.mark.soak

COMMIT = os.environ.get("BASELINE", "a7c5037")
# That release wrongly decayed attention's biases, so it is compared on a family that has none.
FAMILY = "qwen3" if COMMIT == "a7c5037" else "qwen2"
LAYOUTS = {
    "actor_gen": "dp: 2, tp: 2",
    "actor_greedy_gen": "first_device: 1, pp: 2",
    "ref_inf": "first_device: 2, tp: 2",
    "critic_inf": "first_device: 3",
    "actor_train": "dp: 2, pp: 2, recompute: true",
    "critic_train": "tp: 2, pp: 2, offload: true",
    "reward_train": "dp: 2, tp: 2",
}
SAMPLING = ["data.path=prompts.txt", "reward.fn=letters", "generation.max_new_tokens=6"]
OWN = ["--config-dir", "own_algorithm", "algorithm=reinforce"]
# Each algorithm's keys, and its calls.
CASES = {
    "ppo": (
        ["algorithm=ppo", *SAMPLING, "generation.samples_per_prompt=4", "train.ref_ema=0.1"],
        "actor_gen ref_inf critic_inf actor_train critic_train",
    ),
    "grpo": (
        ["algorithm=grpo", *SAMPLING, "generation.top_p=0.9"],
        "actor_gen ref_inf actor_train",
    ),
    "grpo without a penalty": (
        ["algorithm=grpo", *SAMPLING, "train.kl_coef=0"],
        "actor_gen ref_inf actor_train",
    ),
    "remax": (["algorithm=remax", *SAMPLING], "actor_gen actor_greedy_gen actor_train"),
    "dpo": (["algorithm=dpo", "data.path=pairs.jsonl"], "ref_inf actor_train"),
    "rm": (["algorithm=rm", "data.path=pairs.jsonl", "models.reward.path=model"], "reward_train"),
    "sft": (["algorithm=sft", "data.path=completions.jsonl"], "actor_train"),
    "a user's own": ([*OWN, *SAMPLING, "generation.samples_per_prompt=4"], "actor_gen actor_train"),
}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the checkout lacks {COMMIT}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def old(baseline, tmp_path):
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(baseline)}}


@pytest.fixture
def new(tmp_path):
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(ROOT)}}


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_the_baseline_began_ends_as_one_begun_today(tmp_path, baseline, old, new, case):
    keys, calls = CASES[case]
    models.save_tiny(tmp_path / "model", FAMILY, tie_word_embeddings=True, pad_token_id=0)
    (tmp_path / "own_algorithm").symlink_to(baseline / "examples/own_algorithm")
    (tmp_path / "prompts.txt").write_text("a\nbb\nc\nddd\n")
    pairs = [{"prompt": each, "chosen": each * 3, "rejected": "e" + each} for each in "abcd"]
    save_rows(tmp_path / "pairs.jsonl", pairs)
    save_rows(tmp_path / "completions.jsonl", [{"prompt": p, "completion": p * 3} for p in "abcd"])
    placements = "".join(f"  {name}: {{{LAYOUTS[name]}}}\n" for name in calls.split())
    (tmp_path / "plan.yaml").write_text(f"format: 1\ncalls:\n{placements}")
    keys = [
        *keys,
        *([] if case == "rm" else ["models.actor.path=model"]),
        *("plan=plan.yaml", "profile=datasheet", "cluster.devices_per_node=4"),
        *("train.batch_size=4", "train.minibatches=2", "train.lr=1e-2", "train.eps=1e-3"),
        "train.weight_decay=0.1",
    ]
    launch(*keys, "run_dir=then", "train.steps=2", **old)
    assert "Resuming from step 2" in launch(*keys, "run_dir=then", "train.steps=3", **new).said
    launch(*keys, "run_dir=now", "train.steps=3", **new)

    then, now = tmp_path / "then", tmp_path / "now"
    samples = lines(now / "samples.jsonl")
    assert bool(samples) == ("actor_gen" in calls)
    for theirs, ours in zip(lines(then / "samples.jsonl"), samples, strict=True):
        assert theirs == {key: ours[key] for key in theirs}
    exports = sorted(path.relative_to(now) for path in now.glob("export/*/model.safetensors"))
    errors = [difference(load_file(now / each), load_file(then / each)) for each in exports]
    print(f"{case}: {len(samples)} equal samples; weights differ by {max(errors):.1e}")
    assert max(errors) < 1e-5


def test_the_baselines_campaign_goes_on_and_its_profile_and_plan_price(
    tmp_path, baseline, old, new
):
    def table():
        with (tmp_path / "campaign/results.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    file = (baseline / "examples/campaigns/small.yaml").read_text()
    (tmp_path / "grid.yaml").write_text(file.replace("ppo, grpo, remax, dpo", "ppo"))
    keys = ["grid.yaml", "run_dir=campaign", f"cache_dir={tmp_path}/cache", "train.steps=3"]
    toolkit("campaign", *keys, **old)
    before, runs = table(), [path.parent for path in tmp_path.glob("campaign/**/metrics.jsonl")]
    metrics = [(run / "metrics.jsonl").read_text() for run in runs]

    toolkit("campaign", *keys, "repeats=2", **new)
    assert len(table()) == 2 * len(before) == 2 * len(runs) == 4
    assert metrics == [(run / "metrics.jsonl").read_text() for run in runs]
    assert {row["state"] for row in table()} == {row["state"] for row in before}
    toolkit("report", "campaign", **new)
    stored = [f"profile={runs[0]}/profile.json", f"plan={runs[0]}/plan.yaml"]
    job = ["cluster.devices_per_node=2", "models.actor.path=tiny", "data.path=synthetic"]
    assert "actor_train" in toolkit("plan", *job, *stored, **new).stdout
