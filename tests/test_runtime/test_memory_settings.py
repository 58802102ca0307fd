"""Sequence parallelism and the host optimizer give the results of plans without them."""

import json
import shutil
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from search.plan.plan import Prediction, load_plan
from tests.support import runs, traffic
from tests.support.models import save_tiny
from tests.support.runs import assert_same_result, at, difference, train

SPLIT, HOST = {"sequence_parallel": True}, {"host_optimizer": True}
BOTH = SPLIT | HOST
VOCAB = {"vocab_size": 301, "eos_token_id": [2, *range(250, 290)]}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [
        {
            "prompt": "abcdefghijkl"[n:] * (1 + n % 3),
            "chosen": "lkjihgfed"[n:],
            "rejected": "ab" * n,
        }
        for n in range(1, 8)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    biases = {"attention_bias": True, "mlp_bias": True}
    save_tiny(folder / "dense", tie_word_embeddings=True, **biases, **VOCAB)
    save_tiny(folder / "experts", "qwen3_moe", **VOCAB)
    save_tiny(folder / "reward", "qwen3", scores=True, seed=1, **VOCAB)
    return folder


@pytest.fixture(scope="module")
def jobs(inputs):
    common = {
        "models.actor.path": inputs / "dense",
        "data.path": inputs / "rows.jsonl",
        "train.steps": 3,
        "train.batch_size": 4,
        "train.lr": 1e-3,
        # Adam magnifies the rounding of gradients near zero, unless they are below its epsilon.
        "train.eps": 1e-3,
        "train.beta1": 0,
        "train.weight_decay": 0.1,
        "checkpoint.every_steps": 2,
    }
    experts = {"algorithm": "dpo", "models.actor.path": inputs / "experts"}
    own = {
        "ppo": {
            "models.reward.path": inputs / "reward",
            "generation.max_new_tokens": 7,
            "generation.samples_per_prompt": 3,
            "train.minibatches": 2,
        },
        "sft": {"algorithm": "sft", "eval.path": inputs / "rows.jsonl"},
        "bf16": {"algorithm": "sft", "runtime.dtype": "bfloat16", "train.beta1": 0.9},
        "lora": {"algorithm": "dpo", "models.actor.lora_rank": 4},
        "experts": experts,
        "experts with lora": {**experts, "models.actor.lora_rank": 4},
    }
    return {name: common | keys for name, keys in own.items()}


@pytest.fixture(scope="module")
def alone(ranks, jobs, tmp_path_factory):
    found = {}

    def run(job):
        if job not in found:
            found[job] = train(ranks, tmp_path_factory.mktemp("alone"), jobs[job])
        return found[job]

    return run


def assert_identical(run, expected, step=None):
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert difference(*(each.saved("actor", kind, step) for each in (run, expected))) == 0


@pytest.mark.parametrize(
    ("job", "placement"),
    [
        ("ppo", at(tp=2, pp=2, micro_batch_tokens=24, **BOTH)),
        soak("lora", at(tp=2, recompute=True, **BOTH)),
        soak("experts", at(dp=2, ep=2, tp=2, micro_batch_tokens=20, **BOTH)),
        soak("ppo", at(dp=2, tp=4, recompute=True, **SPLIT)),
        soak("ppo", at(tp=3, recompute=True, recompute_above=20, **SPLIT)),
        soak("ppo", at(dp=3, offload=True, **HOST)),
        soak("sft", at(tp=2, pp=3, micro_batch_tokens=1, **SPLIT)),
        soak("lora", at(dp=2, tp=2, pp=2, micro_batch_tokens=1, **BOTH)),
        soak("experts", at(tp=6, **SPLIT)),
        soak("experts", at(dp=4, ep=2, tp=2, recompute=True, micro_batch_tokens=1, **BOTH)),
        soak("experts", at(dp=2, ep=2, tp=2, pp=2, micro_batch_tokens=30, **BOTH)),
        soak("experts with lora", at(dp=2, ep=2, tp=2, **BOTH)),
    ],
)
def test_they_give_the_result_of_one_process(ranks, jobs, alone, tmp_path, job, placement):
    run = train(ranks, tmp_path, jobs[job], {"rest": placement})
    assert_same_result(run, alone(job), ["actor", "critic"] if job == "ppo" else ["actor"])
    for ours, theirs in zip(run.evaluations, alone(job).evaluations, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)


def test_fewer_tokens_than_ranks_with_the_collectives_of_a_cuda_run(ranks, jobs, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4)
    keys = {**jobs["bf16"], "runtime.dtype": "float32", "data.path": rows, "train.batch_size": 1}
    split = train(ranks, tmp_path / "split", keys, {"rest": at(tp=4, **SPLIT)}, like_nccl=True)
    assert_same_result(split, train(ranks, tmp_path / "alone", keys), ["actor"])


@pytest.mark.soak
def test_stages_send_only_their_own_tokens(ranks, jobs, tmp_path):
    def sent(name, **settings):
        plan = {"rest": at(tp=2, pp=2, **settings)}
        keys = {**jobs["lora"], "train.steps": 1}
        with patch.object(traffic, "check", wraps=traffic.check) as check:
            train(ranks, tmp_path / name, keys, plan)
        return traffic.received_bytes(*check.call_args.args)[0, 2]

    assert sent("split", **SPLIT) == pytest.approx(sent("whole") / 2, rel=0.02)


def test_a_host_optimizer_changes_no_bit_in_bf16(ranks, jobs, tmp_path):
    plans = {"device": at(dp=2), "host": at(dp=2, **HOST)}
    assert_identical(
        *(train(ranks, tmp_path / n, jobs["bf16"], {"rest": each}) for n, each in plans.items())
    )


@pytest.mark.parametrize(("before", "after"), [(HOST, {}), soak({}, HOST)])
def test_a_run_resumes_with_its_optimizer_elsewhere(ranks, jobs, alone, tmp_path, before, after):
    train(ranks, tmp_path, jobs["bf16"], {"rest": at(**before)})
    shutil.rmtree(tmp_path / "checkpoints/step-3")
    assert_identical(train(ranks, tmp_path, jobs["bf16"], {"rest": at(**after)}), alone("bf16"))


def serve_with_a_slow_disk(*arguments):
    from runtime.devices.device import Device
    from runtime.worker import checkpoint_io

    write = checkpoint_io.write_rank_file

    def late(*given):
        time.sleep(0.3)
        return write(*given)

    with (
        patch.object(checkpoint_io, "write_rank_file", late),
        patch.object(Device, "to_host", autospec=True, side_effect=Device.to_host) as copying,
    ):
        runs.serve_recorded(*arguments)
    return copying.call_count


def test_an_update_waits_for_the_checkpoint_that_reads_the_state(ranks, jobs, alone, tmp_path):
    folder, _ = runs.prepare(tmp_path, jobs["bf16"], {"rest": at(**HOST)})
    replace(load_plan(folder.plan), predicted=Prediction(saves_in_place=True)).save(folder.plan)
    environment = {"XDG_CACHE_HOME": str(tmp_path)}
    assert ranks.run(1, serve_with_a_slow_disk, folder.path, environment, False) == [0]
    assert_identical(runs.Finished(folder), alone("bf16"), step=2)


def test_the_state_streams_through_a_cuda_device_in_small_chunks(monkeypatch):
    from tests.support.fake_cuda import open_fake

    device, driver = open_fake(monkeypatch)
    staging, widths = device.staging(3, 10_000), []
    assert [entry[2] for entry in driver.log if entry[0] == "pin"] == [3 * 10_000 * 4]
    for _ in range(2):
        for columns, values in staging.chunks(slice(7, 10_000)):
            values += torch.arange(columns.start, columns.stop) * torch.tensor([[1], [2], [3]])
            widths.append(values.shape[1])
        staging.finish()
    expected = torch.arange(10_000.0) * torch.tensor([[2], [4], [6]])
    assert torch.equal(staging.content[:, 7:], expected[:, 7:])
    assert not staging.content[:, :7].any() and max(widths) < 10_000 / 15
