"""The operations of experts: the twins against transformers, and Triton's against the twins."""

from dataclasses import replace

import pytest
import torch

from runtime.kernels import launch
from runtime.kernels.table import Kernels, load
from runtime.model.grouped_linear import GroupedLinear
from search.plan.kernels import EXPERT_OPERATIONS, TWINS
from search.plan.model.experts import Experts
from search.plan.model.lora import Lora
from tests.test_kernels.test_twins import KIND, case_of, odd

soak = pytest.mark.soak
both = pytest.mark.parametrize("name", ["torch", "triton"])


def mixture(**sizes):
    [layer] = (spec := odd()).layers
    sizes = {"count": 5, "top_k": 2, "width": 37, **sizes}
    mlp = Experts(hidden=spec.hidden, norm=layer.mlp.norm, **sizes)
    return replace(spec, layers=(layer._replace(mlp=mlp),))


def kernels_of(name):
    return Kernels.of(TWINS | dict.fromkeys(EXPERT_OPERATIONS, name))


def branch(kernels, x, router, gate_up, down, own, *, static=False, renormalise=True):
    """The sum of the `own` experts' outputs, at a top-k of 2."""
    gates, experts = kernels.route(x @ router.t(), 2, renormalise)
    groups = kernels.dispatch(experts, own, static=static)
    x = GroupedLinear(gate_up, kernels)(x, groups, gathers=True, gated=True)
    return groups.combine(GroupedLinear(down, kernels)(x, groups), gates)


def inputs(place, dtype=torch.float32):
    """Tokens, and the weights of 5 experts."""
    torch.manual_seed(0)
    sizes = (11, 24), (5, 24), (5, 2 * 9, 24), (5, 24, 9)
    return [torch.randn(size, device=place, dtype=dtype) / 3 for size in sizes]


@both
@pytest.mark.parametrize("renormalise", [True, False])
def test_the_ranks_parts_add_up_to_transformers_layer_and_gradients(name, renormalise):
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    sizes = {"hidden_size": 24, "moe_intermediate_size": 9, "num_experts": 5}
    config = Qwen3MoeConfig(num_experts_per_tok=2, norm_topk_prob=renormalise, **sizes)
    theirs = modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config).to(KIND)
    x, router, gate_up, down = (each.requires_grad_() for each in inputs(KIND))
    parameters = theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj
    for parameter, values in zip(parameters, (router, gate_up, down), strict=True):
        parameter.data = values.detach()
    gate_up.grad, down.grad, ours = torch.zeros_like(gate_up), torch.zeros_like(down), 0
    for own in (range(3), range(3, 3), range(3, 4), range(4, 5)):
        parts = [each.detach()[own.start : own.stop].requires_grad_() for each in (gate_up, down)]
        for part, whole in zip(parts, (gate_up, down), strict=True):
            part.grad = whole.grad[own.start : own.stop]
        ours += branch(kernels_of(name), x, router, *parts, own, renormalise=renormalise)
    ours.square().sum().backward()
    [wanted] = theirs(x[None])
    gradients = torch.autograd.grad(wanted.square().sum(), (x, *parameters))
    found = [ours, x.grad, router.grad, gate_up.grad, down.grad]
    torch.testing.assert_close(found, [wanted, *gradients])


PARTS = {
    "whole": (mixture(), 1, 0),
    "fewer experts than a token takes": (mixture(renormalise=False), 3, 2),
    "no expert": (mixture(), 7, 6),
    "adapters": (mixture(count=2, top_k=1).with_lora(Lora(rank=9)), 1, 0),
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("operation", EXPERT_OPERATIONS)
def test_a_kernel_matches_its_twin_forward_and_backward(operation, part, monkeypatch):
    if part == "whole":
        monkeypatch.setattr(launch, "WIDENED_TILE", 0)
    case = case_of(*PARTS[part], tokens=7, loads=(45,))
    assert case.error(operation, load(operation, "triton")) < 0.1


@soak
@pytest.mark.parametrize(("dtype", "loads"), [("float32", (400,)), ("bfloat16", (7, 70, 1500))])
def test_every_tile_matches_the_twin_over_several_bands(dtype, loads, monkeypatch):
    monkeypatch.setattr(launch, "WIDENED_TILE", 0)
    case = case_of(mixture(count=4, top_k=3, width=141), 2, 0, dtype)
    error = replace(case, loads=loads).error("grouped_matmul", load("grouped_matmul", "triton"))
    assert error < (0.1 if dtype == "float32" else 1)


def test_the_sort_loops_over_many_pairs():
    experts = torch.rand(3000, 9, device=KIND).topk(3).indices
    ours, twin = (vars(load("dispatch", n)(experts, range(2, 6))) for n in ("triton", "torch"))
    torch.testing.assert_close(ours, twin)


@pytest.mark.parametrize("operation", EXPERT_OPERATIONS)
def test_a_kernel_takes_no_tokens(operation):
    case = case_of(mixture(), 1, 0, tokens=0, loads=(0,))
    results = getattr(case, operation)()(load(operation, "triton"))
    assert results and not any(each.any() for each in results)


@both
def test_ties_go_to_the_lowest_expert_and_nan_still_routes(name):
    nan, never = torch.nan, -torch.inf
    logits = [[1, 3, 3, 0, 3], [nan] * 5, [never, never, 2, never, never], [9, 8, 7, -300, -301]]
    given = torch.tensor([[-1, 0]] * 3 + [[4, 3]], device=KIND)
    gates, experts = load("route", name)(torch.tensor(logits, device=KIND), 2, True, given)
    assert experts.tolist() == [[1, 2], [0, 1], [2, 0], [4, 3]]
    wanted = [[0.5, 0.5], [nan, nan], [1, 0], [1 / (1 + torch.e), 1 / (1 + 1 / torch.e)]]
    torch.testing.assert_close(gates.cpu(), torch.tensor(wanted), equal_nan=True)


@both
def test_neither_padding_nor_an_expert_without_rows_is_read(name):
    kernels, (x, _, gate_up, _) = kernels_of(name), inputs(KIND)
    groups = kernels.dispatch(torch.tensor([[4, 1], [-1, 7], [1, 0]], device=KIND), range(1, 6))
    assert groups.offsets.tolist() == [0, 2, 2, 2, 3, 3] and len(groups.sources) == 6
    rows, total = groups.gather(x[:3]), torch.zeros_like(gate_up)
    rows[3:] = gate_up[[1, 2, 4]] = torch.nan
    y = kernels.grouped_matmul.multiply(rows, gate_up, groups)
    y[3:] = torch.nan
    kernels.grouped_matmul.accumulate(total, y, rows, groups)
    wanted = [x[0] @ (gate_up[0] + gate_up[3]).t(), y.new_zeros(18), x[2] @ gate_up[0].t()]
    torch.testing.assert_close(groups.combine(y), torch.stack(wanted))
    assert total.isfinite().all() and total.flatten(1).any(1).tolist() == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("own", [range(5), range(3, 4), range(2, 2)], ids=len)
def test_the_static_twin_gives_the_same_and_reads_no_value(own):
    from torch._subclasses.fake_tensor import FakeTensorMode

    def run(static):
        x, router, *weights = inputs("cpu")
        parts = (each[own.start : own.stop] for each in weights)
        return branch(Kernels.of(), x, router, *parts, own, static=static)

    torch.testing.assert_close(run(True), run(False))
    with FakeTensorMode():
        assert run(True).shape == (11, 24)


@pytest.mark.gpu
@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_captured_layer_follows_new_routes(name, dtype):
    (x, *weights), kernels = inputs("cuda", dtype), kernels_of(name)
    branch(kernels, x, *weights, range(5), static=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = branch(kernels, x, *weights, range(5), static=True)
    x.neg_()
    graph.replay()
    assert y.equal(branch(kernels, x, *weights, range(5), static=True))
