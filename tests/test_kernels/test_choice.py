"""Which kernels a job runs, and that it says so."""

import json
import sys
from copy import deepcopy

import pytest

from conf.compose import compose
from runtime.devices import settings as device_settings
from runtime.devices.device import Device
from runtime.devices.settings import DeviceSettings
from runtime.kernel_check import choice
from runtime.kernel_check.cases import KernelCase
from runtime.kernel_check.choice import choose_kernels
from runtime.kernels import swiglu_triton
from runtime.kernels.attention import attention
from runtime.kernels.launch import INTERPRETED
from runtime.kernels.swiglu import swiglu
from runtime.kernels.table import load
from search.plan.kernels import (
    EXPERT_OPERATIONS,
    OPERATIONS,
    TRITON_OPERATIONS,
    TWINS,
    expected,
    with_experts,
)
from search.plan.model.spec import uniform_spec
from tests.support import models
from tests.support.launches import QUICK, launch, toolkit
from tests.support.runs import at, difference, train
from toolkit.checkup.setup import built_in_spec

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
SPEC = uniform_spec(layers=1, hidden=16, mlp=24, heads=2, kv_heads=1, head_dim=8, vocab=200)
TRITON = {**TWINS, **dict.fromkeys(TRITON_OPERATIONS, "triton")}


def choose(*keys, **options):
    config = compose(keys or ["runtime.kernels=triton"])
    device = Device(DeviceSettings.of(config))
    return choose_kernels(device, [(SPEC, 1, 0)], **options), device


def test_auto_is_the_fast_path_on_cuda_and_plain_torch_on_cpu():
    assert choose("runtime.kernels=auto")[0].kernels == TWINS
    assert "torch" not in expected(compose(["cluster.device=cuda"])).values()
    assert expected(compose(["cluster.device=cuda", "runtime.dtype=float32"])) == TRITON


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_check_of_every_operation_can_fail(operation):
    case = KernelCase(device=Device(DeviceSettings.of(compose([]))), spec=SPEC)
    trial, twin = getattr(case, operation)(), load(operation, "torch")

    class Skewed(KernelCase):
        pass

    def skewed(implementation):
        *others, last = trial(twin)
        return [*others, last if implementation is twin else last * 1.001]

    setattr(Skewed, operation, lambda _: skewed)
    assert case.error(operation, twin) == 0
    assert Skewed(device=case.device, spec=SPEC).error(operation, None) > 1


def test_a_kernel_with_a_wrong_gradient_is_named_and_replaced(monkeypatch):
    monkeypatch.setattr(swiglu_triton, "swiglu", lambda x: 2 * swiglu(x) - swiglu(x).detach())
    found, device = choose()
    assert found.kernels == device.kernels.names == {**TRITON, "swiglu": "torch"}
    assert device.kernels.swiglu is swiglu
    [warning] = found.warnings
    assert warning.startswith("torch replaces triton for swiglu:") and "tolerance" in warning


def test_without_triton_every_kernel_is_named_and_replaced(monkeypatch):
    for module in [name for name in sys.modules if name.endswith("_triton") and "kernels" in name]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "triton", None)
    found, _ = choose()
    assert found.kernels == TWINS
    for operation in TRITON_OPERATIONS:
        assert any(operation in each.partition(":")[0] for each in found.warnings)
    assert all("ModuleNotFoundError" in w and "pip install" in w for w in found.warnings)


def test_a_kernel_that_fails_on_one_rank_is_replaced_on_all():
    def share(mine):
        theirs = deepcopy(mine)
        theirs[0]["sample"]["triton"]["failure"] = "no C compiler"
        return [mine, theirs]

    found, _ = choose(all_gather=share)
    assert found.kernels == {**TRITON, "sample": "torch"}
    assert "rank 1: no C compiler" in found.warnings[0]


def test_the_kernels_of_experts_are_chosen_on_all_ranks_if_any_has_experts():
    def share(mine):
        theirs = deepcopy(mine)
        theirs[0]["dispatch"]["triton"]["failure"], theirs[2] = "no C compiler", True
        return [mine, theirs]

    found, _ = choose(all_gather=share, operations=EXPERT_OPERATIONS)
    assert [found.kernels[each] for each in EXPERT_OPERATIONS] == ["triton", "torch", "triton"]


def test_a_router_that_does_not_renormalise_is_named_and_replaced(monkeypatch):
    def wrong(logits, top_k, _, given):
        return load("route", "torch")(logits, top_k, False, given)

    monkeypatch.setattr("runtime.kernels.route_triton.route", wrong)
    device = Device(DeviceSettings.of(compose(["runtime.kernels=triton"])))
    found = choose_kernels(device, [(built_in_spec("tiny-moe"), 1, 0)], operations=["route"])
    assert found.warnings[0].startswith("torch replaces triton for route:")


@pytest.fixture
def rivals(monkeypatch):
    """Both flash-attns count as installed. The test says how long each implementation takes."""
    seconds = {}

    def stand_in(operation, name):
        if isinstance(seconds[name], Exception):
            raise seconds[name]
        return lambda *arguments: attention(*arguments), seconds[name]

    def load_and_time(operation, name):
        function, function.seconds = stand_in(operation, name)
        return function

    monkeypatch.setattr(device_settings, "candidates", lambda _: {"attention": list(seconds)})
    monkeypatch.setattr(choice, "installed_version", lambda _: "3.0")
    monkeypatch.setattr(choice, "load", load_and_time)
    monkeypatch.setattr(choice, "_seconds", lambda case, operation, function: function.seconds)
    monkeypatch.setattr(Device, "use_kernels", lambda *_, **__: None)
    return seconds


@pytest.mark.parametrize(
    ("flash", "priced", "chosen"),
    [
        (0.7, {}, "flash-attn-3"),
        (0.99, {}, "torch-flash"),
        (0.7, {"attention": "torch-flash"}, "torch-flash"),
        (1.5, {"attention": "flash-attn-3"}, "flash-attn-3"),
    ],
)
def test_flash_attn_is_used_where_it_is_faster_or_was_priced(rivals, flash, priced, chosen):
    rivals.update({"torch-flash": 1.0, "flash-attn-3": flash, "flash-attn-2": 1.2})
    found, _ = choose(priced=priced)
    assert (found.kernels["attention"], found.warnings) == (chosen, [])


def test_a_flash_attn_built_for_another_torch_is_named(rivals):
    rivals.update({"torch-flash": 1.0, "flash-attn-2": ImportError("undefined symbol: _ZN3c10")})
    found, _ = choose()
    assert found.kernels["attention"] == "torch-flash"
    assert "flash-attn-2" in found.warnings[0] and "undefined symbol" in found.warnings[0]


def test_timing_runs_the_implementation_at_the_timed_sizes(monkeypatch):
    monkeypatch.setattr(choice, "_TIMED", {"rows": ((4, (60,)),), "windows": (None,)})
    seen = []

    def counting(segments, device):
        seen.append(segments[0].keys)
        return attention(segments, device)

    case = KernelCase(
        device=Device(DeviceSettings.of(compose([]))),
        spec=uniform_spec(layers=1, hidden=16, mlp=24, heads=1, kv_heads=1, head_dim=8, vocab=200),
    )
    assert choice._seconds(case, "attention", counting) > 0 and set(seen) == {64}


@pytest.mark.parametrize(
    ("family", "settings", "plan"),
    [
        ("qwen3", {}, {"actor_gen": at(tp=2, pp=2), "rest": at(tp=2, recompute=True)}),
        # The vocabulary has three blocks, so one of four parts has none.
        pytest.param("mistral", {"sliding_window": 5}, {"rest": at(tp=4)}, marks=pytest.mark.soak),
        pytest.param("qwen3_moe", {}, {"rest": at(dp=2, tp=2, ep=2)}, marks=pytest.mark.soak),
    ],
)
def test_a_run_on_triton_gives_the_tokens_and_gradients_of_torch(
    ranks, tmp_path, family, settings, plan
):
    folder = models.save_tiny(tmp_path / "model", family, vocab_size=300, **settings)
    (reward := tmp_path / "reward.py").write_text(
        "def score(completions, **_):\n    return [sum(map(ord, c)) % 7 for c in completions]\n"
    )
    keys = {
        "algorithm": "grpo",
        "models.actor.path": folder,
        "data.path": "letters",
        "reward.fn": f"{reward}:score",
        "train.steps": 1,
        "train.batch_size": 2,
        "train.beta1": 0,
        "generation.samples_per_prompt": 3,
        "generation.max_new_tokens": 7,
        "generation.min_new_tokens": 2,
        "generation.top_k": 100,
        "generation.top_p": 0.9,
        "generation.temperature": 0.8,
    }
    plain = train(ranks, tmp_path / "torch", keys)
    fused = train(ranks, tmp_path / "triton", {**keys, "runtime.kernels": "triton"}, plan)
    assert fused.samples == plain.samples
    assert difference(fused.saved("actor", "exp_avg"), plain.saved("actor", "exp_avg")) < 1e-4
    for run, kernels in ((plain, TWINS), (fused, TRITON)):
        kernels = with_experts(kernels) if family == "qwen3_moe" else kernels
        record = json.loads(run.folder.kernels.read_text())
        assert (record["format"], record["kernels"], record["warnings"]) == (1, kernels, [])


@pytest.mark.soak
def test_a_replaced_kernel_shows_in_the_launchs_output_and_in_the_status(tmp_path):
    (tmp_path / "hidden/triton").mkdir(parents=True)
    (tmp_path / "hidden/triton/__init__.py").write_text("raise ImportError('it is broken')")
    keys = (*QUICK, "runtime.kernels=triton", "train.steps=1", f"run_dir={tmp_path}/run")
    said = launch(*keys, env={"PYTHONPATH": str(tmp_path / "hidden")}).said
    assert said.count("warning: torch replaces triton for norm, rope, ") == 1
    assert "priced with other kernels" in said
    assert "it is broken" in toolkit("status", tmp_path / "run").stdout
    assert json.loads((tmp_path / "run/kernels.json").read_text())["kernels"] == TWINS
