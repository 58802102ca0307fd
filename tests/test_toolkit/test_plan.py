import json
import re
import subprocess
import sys

import pytest
import yaml

from benchmarks.planner_published import REAL_PROFILE
from conf.errors import InputError
from tests.support.launches import toolkit
from tests.support.shared import shared_data
from toolkit import plan as command

JOB = (
    *(
        "cluster=h100",
        "profile=datasheet",
        "models.actor.path=llama-3.1-8b",
        "search.proposals=200",
    ),
    *("workload.prompt_tokens=512", "workload.response_tokens=512"),
)
SMALL = ("algorithm=sft", "models.actor.path=llama-3.2-1b", "plan=heuristic")


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert command.main([*JOB, *map(str, arguments)]) == 0
        said = capsys.readouterr().out
        return json.loads(said) if "json=true" in arguments else said

    return run


def test_json_has_the_promised_figures_and_planning_loads_no_torch():
    check = "import sys, toolkit.plan as p; p.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    line = [sys.executable, "-c", check, *JOB, "json=true", "train.steps=36"]
    found = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    assert found["lower_bound_seconds"] < found["step_seconds"] <= found["uniform_step_seconds"]
    assert found["uniform_step_seconds"] <= found["heuristic_step_seconds"]
    assert found["gpu_hours"] == pytest.approx(found["step_seconds"] * 36 * 8 / 3600)
    assert 20 < found["peak_memory_gb"] <= 85.5
    assert found["profile"] == "datasheet"
    assert set(found["calls"]) == {
        "actor_gen",
        "ref_inf",
        "critic_inf",
        "actor_train",
        "critic_train",
    }
    assert all(call["seconds"] > 0 and call["dp"] for call in found["calls"].values())


def test_the_terminal_shows_the_plan_its_timeline_and_that_it_is_from_a_datasheet(plan):
    said = plan("plan=heuristic")
    assert "estimated from the datasheet" in said
    assert re.search(r"actor_train +0-7 +1 +8 +1", said)
    assert re.search(r"0-7 +A{9,}[B-E.]+ +[\d.]+ GB", said)
    assert "GPU-hours" in said


def test_the_timeline_shows_the_next_step_where_steps_overlap(plan):
    said = plan("plan=split", "algorithm=dpo")
    assert "small letters" in said
    assert re.search(r" A+\.*a+[.a]* ", said)
    assert "small letters" not in plan("plan=heuristic", "algorithm=dpo")


def test_printed_calls_and_a_saved_plan_price_the_same_again(plan, tmp_path):
    first = plan("json=true", "--save", saved := tmp_path / "saved.yaml")
    pasted = {"format": 1, "calls": first["calls"], "order": first["order"]}
    (tmp_path / "pasted.yaml").write_text(yaml.safe_dump(pasted))
    for path in (saved, tmp_path / "pasted.yaml"):
        assert plan("json=true", f"plan={path}")["step_seconds"] == first["step_seconds"]


def test_settings_that_a_plan_file_leaves_open_are_chosen_to_fit(plan, tmp_path):
    path, tight = tmp_path / "plan.yaml", ("algorithm=sft", "cluster.device_memory_gb=27")
    plain = "sequence_parallel: false, host_optimizer: false"
    path.write_text("format: 1\ncalls: {actor_train: {tp: 8, " + plain + "}}")
    long = (*tight, "workload.response_tokens=8192", f"plan={path}", "json=true")
    assert plan(*long)["calls"]["actor_train"]["recompute"]
    path.write_text("format: 1\ncalls: {actor_train: {tp: 8, recompute: false, " + plain + "}}")
    with pytest.raises(InputError, match=r"does not fit.*during actor_train.*plan=search finds"):
        plan(*long)


@pytest.mark.soak
def test_when_nothing_fits_the_least_nodes_are_named(plan):
    large = ("algorithm=grpo", "models.actor.path=llama-3.1-70b", "cluster.devices_per_node=2")
    said = toolkit("plan", *JOB, *large, status=2).said
    assert re.search(r"would need [\d.]+ GB during actor_train \(.*optimizer state", said)
    nodes = int(re.search(r"cluster.nodes=(\d+)", said)[1])
    assert plan(*large, f"cluster.nodes={nodes}", "json=true", "search.proposals=2000")
    with pytest.raises(InputError, match="No plan fits"):
        plan(*large, f"cluster.nodes={nodes - 1}")


def test_when_sequences_are_too_long_a_length_that_fits_is_named(plan):
    job = ("algorithm=sft", "cluster.device_memory_gb=14")
    with pytest.raises(InputError, match="No plan fits") as refusal:
        plan(*job, "workload.response_tokens=100000")
    assert plan(*job, re.search(r"workload.response_tokens=\d+", str(refusal.value))[0])


@pytest.mark.soak
def test_the_advised_length_is_near_the_longest_that_fits(plan):
    job = ("algorithm=sft", "cluster.device_memory_gb=14")
    with pytest.raises(InputError) as refusal:
        plan(*job, "workload.response_tokens=96000")
    advised = int(re.search(r"workload.response_tokens=(\d+)", str(refusal.value))[1])
    with pytest.raises(InputError, match="No plan fits"):
        plan(*job, f"workload.response_tokens={advised + 3000}")


@pytest.mark.soak
def test_running_out_of_time_is_not_told_as_running_out_of_memory(plan):
    hurried = ("cluster.nodes=2", "search.seconds=1e-9")
    assert plan(*hurried, "plan=split", "json=true")["step_seconds"] > 0
    said = plan(*hurried)
    assert "split was not found in time" in said and "lower bound are loose" in said
    assert "reached search.seconds" in plan(hurried[1], "cluster.nodes=1,2")
    assert "split needs 3 devices" in plan("cluster.devices_per_node=2", "cluster=h200")


def test_several_node_counts_show_time_against_cost(plan):
    job = ("algorithm=sft", "models.actor.path=qwen2.5-32b", "cluster.devices_per_node=4")
    job += ("cluster.host_memory_gb=300",)
    small, middle, large = plan(*job, "cluster.nodes=1,3,6", "json=true")["sizes"]
    assert small == {"nodes": 1, "step_seconds": None}
    assert large["step_seconds"] < middle["step_seconds"]
    assert large["gpu_hours"] > middle["gpu_hours"]
    assert "does not fit" in plan(*job, "cluster.nodes=1,3")


def test_the_timeline_is_drawn_on_request(plan, tmp_path):
    plan("plan=split", "--picture", picture := tmp_path / "step.svg")
    assert "critic_train" in picture.read_text()
    with pytest.raises(InputError, match="cannot be written"):
        plan("plan=split", "--picture", tmp_path / "step.doc")


def test_a_profile_file_stands_for_its_own_hardware_and_says_what_it_is(plan):
    found = plan(
        "cluster=local", "cluster.devices_per_node=8", f"profile={REAL_PROFILE}", "json=true"
    )
    assert (found["hardware"], found["profile"]) == ("a800", "fitted")
    assert "graph capture" in " ".join(found["notes"])


def test_without_a_cached_profile_a_cluster_is_planned_from_its_datasheet(plan):
    assert "No measured profile is cached" in plan("profile=auto", "plan=uniform")


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("cluster=local cluster.hardware=h100", "names a GPU"),
        ("plan=heuristc", "Did you mean heuristic"),
        ("profile=missing.json", "is not a file"),
        ("cluster.hardware=v100", "no datasheet.*h100, h200, a100"),
        *(
            (f"cluster.hardware={card}", f"no datasheet for cluster.hardware={card}.*profile=auto")
            for card in ("gh200", "h100-pcie", "h100-nvl", "h200_nvl", "a100_3g.40gb", "h100-94gb")
        ),
        ("plan=split cluster.devices_per_node=2", "need 3, and the cluster has 2"),
    ],
)
def test_bad_input_is_refused_with_what_would_work(plan, key, said):
    with pytest.raises(InputError, match=said):
        plan(*key.split())


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("NVIDIA H100 80GB HBM3", 85.5), ("NVIDIA A100-SXM4-40GB", 42.4), ("a100_80g", 85.1)],
)
def test_a_card_is_known_by_the_names_that_nvidia_and_slurm_give_it(plan, name, gigabytes):
    found = plan(*SMALL, f"cluster.hardware={name}", "json=true")
    assert found["device_memory_gb"] == gigabytes


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("workload.response_tokens=3585", "512 tokens and an answer of 3,585 .* 4,096 positions"),
        ("algorithm=grpo generation.max_new_tokens=3585", "answer of 3,585 .* 4,096 positions"),
        ("workload.response_tokens=3585 cluster.nodes=1,2", "4,096 positions"),
        ("workload.prompt_tokens=2049", "over data.max_prompt_tokens=2048"),
        ("data.max_response_tokens=511", "over data.max_response_tokens=511"),
    ],
)
def test_a_plan_says_which_lengths_a_launch_would_refuse(plan, keys, said):
    job = (*SMALL, "models.actor.path=llama-2-7b")
    assert re.search(f"A launch would refuse.*{said}", plan(*job, *keys.split()))


def test_lengths_that_fill_the_positions_exactly_draw_no_note(plan):
    assert "refuse" not in plan(
        *SMALL, "models.actor.path=llama-2-7b", "workload.response_tokens=3584"
    )


def test_the_lower_bound_holds_for_a_layout_that_the_search_never_tries(plan, tmp_path):
    """tp across four nodes beats every plan on the search's meshes."""
    (path := tmp_path / "plan.yaml").write_text("format: 1\ncalls: {actor_train: {tp: 4}}")
    job = (*SMALL, "cluster.nodes=4", "cluster.devices_per_node=1", "train.batch_size=1")
    job = (*job, "workload.response_tokens=30000", "json=true")
    searched, own = plan(*job, "plan=search"), plan(*job, f"plan={path}")
    assert own["step_seconds"] < searched["lower_bound_seconds"] <= searched["step_seconds"]
    assert 0.9 * own["step_seconds"] < own["lower_bound_seconds"] < own["step_seconds"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("plan.yaml", "calls:\n  actor_train: {dp: 8}\n  actor_train: {tp: 8}", "line 4 repeats"),
        ("plan.yaml", "calls: {actor_train: {dp: 8, dp: 4}}", "line 2 repeats dp"),
        ("plan.yaml", "calls: {}\ncalls: {actor_train: {dp: 8}}", "line 3 repeats calls"),
        ("plan.json", '"calls": {"actor_train": {"dp": 8, "dp": 4}}', "repeats dp"),
        ("plan.yaml", "calls: {actor_train: {micro_batch_tokens: 10:00}}", "whole number"),
    ],
)
def test_a_plan_file_that_says_two_things_is_refused(plan, tmp_path, name, text, said):
    whole = f"format: 1\n{text}" if name == "plan.yaml" else f'{{"format": 1, {text}}}'
    (tmp_path / name).write_text(whole)
    with pytest.raises(InputError, match=said):
        plan(*SMALL, f"plan={tmp_path / name}")


def test_a_plan_file_may_share_settings_and_pad_numbers_with_zeros(plan, tmp_path):
    calls = "ref_inf: &all {dp: 8, micro_batch_tokens: 01024}, actor_train: {<<: *all, dp: 4}"
    (path := tmp_path / "plan.yaml").write_text(f"format: 1\ncalls: {{{calls}}}")
    found = plan(*SMALL, "algorithm=dpo", f"plan={path}", "json=true")["calls"]["actor_train"]
    assert (found["dp"], found["micro_batch_tokens"]) == (4, 1024)


@pytest.fixture
def warnings(capsys):
    def run(*arguments):
        assert command.main([*JOB, *SMALL, "search.proposals=null", *map(str, arguments)]) == 0
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("algorithm=grpo data.max_response_tokens=512", "generation.max_new_tokens limits"),
        ("algorithm=dpo train.kl_coef=0.1", "algorithm.beta"),
        ("algorithm=grpo models.critic.path=tiny", "no critic"),
        ("algorithm=dpo models.ref.lr=1e-5", "does not train"),
        ("algorithm=grpo reward.model_weight=2", "models.reward.path is not set"),
        ("algorithm=grpo generation.temperature=0 generation.top_p=0.9", "greedy"),
        ("generation.samples_per_prompt=4", "generates nothing"),
        ("reward.fn=gsm8k", "uses no reward"),
        ("eval.every_steps=5", "eval.path is not set"),
        ("train.final_lr_share=0.1", "constant"),
        ("models.actor.lr=1e-5 train.lr=1e-4", "its own lr"),
        ("cluster.launcher=local cluster.partition=gpu", "this machine"),
        ("+algorithm.clip=0.3", "not an option of sft"),
    ],
)
def test_a_key_with_no_effect_is_reported(warnings, keys, said):
    idle = keys.split()[-1].partition("=")[0].lstrip("+")
    assert re.fullmatch(f"warning: {idle} has no effect: .*{said}.*\n", warnings(*keys.split()))


@pytest.mark.parametrize(
    "keys",
    [
        "models.actor.lr=${train.lr} train.lr=1e-4",
        "algorithm=grpo +algorithm.kl_coef=${train.kl_coef} train.kl_coef=0.1",
        "algorithm=grpo data.chosen_key=good data.rejected_key=bad",
    ],
)
def test_a_key_with_an_indirect_effect_draws_no_warning(warnings, keys):
    assert not warnings(*keys.split())


@pytest.mark.soak
@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "remax", "dpo", "sft", "rm"])
def test_an_algorithms_own_defaults_and_its_saved_plan_draw_no_warning(
    warnings, tmp_path, algorithm
):
    assert not warnings(f"algorithm={algorithm}", "--save", saved := tmp_path / "plan.yaml")
    assert not warnings(f"algorithm={algorithm}", f"plan={saved}")


def test_a_plan_files_setting_with_no_effect_is_reported(warnings, tmp_path):
    calls = "ref_inf: {dp: 8, recompute: true}, actor_train: {dp: 8, cache_tokens: 64}"
    (path := tmp_path / "plan.yaml").write_text(f"format: 1\ncalls: {{{calls}}}")
    said = warnings("algorithm=dpo", f"plan={path}")
    assert "recompute for ref_inf has no effect" in said
    assert "cache_tokens for actor_train has no effect" in said


@pytest.mark.soak
def test_every_real_config_is_planned(plan):
    folders = sorted(shared_data("configs").iterdir())
    assert len(folders) > 5
    for folder in folders:
        nodes = 4 if any(size in folder.name for size in ("70B", "30B", "8x7B")) else 1
        job = (
            "algorithm=grpo",
            f"models.actor.path={folder}",
            f"cluster.nodes={nodes}",
            "json=true",
        )
        assert plan(*job)["step_seconds"] > 0
