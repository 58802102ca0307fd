"""LoRA on routers and experts, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.errors import InputError
from runtime.checkpoint.peft_export import adapter_config, write_adapter
from runtime.model.adapter_start import AdapterStart
from runtime.model.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFile, trained_slices
from runtime.model.pretrained import Pretrained
from search.plan.model.lora import Lora
from search.plan.model.reading import read_spec
from tests.support import lora, models
from tests.support.runs import assert_same_result, at, difference, train
from toolkit.inputs.peft_config import PeftConfig

soak = pytest.mark.soak
FAMILIES = "qwen3_moe", "mixtral"
PLANS = {
    "alone": at(),
    "tp2 ep2, recomputed": at(dp=2, tp=2, ep=2, micro_batch_tokens=9, recompute=True),
    "dp4 ep2 pp2": at(dp=4, ep=2, pp=2),
    "a rank with no expert": at(dp=2, tp=3, ep=2),
}
DENSE_NAMES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "all": {},
    # On Mixtral, PEFT adapts only attention for these.
    "a dense model's names": {"target_modules": DENSE_NAMES},
    "gate_up alone": {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]},
    "down, and one layer's q": {
        "target_modules": ["q_proj"],
        "target_parameters": ["down_proj"],
        "layers_to_transform": [1],
    },
    "one router": {"target_modules": [], "target_parameters": ["layers.2.mlp.gate.weight"], "r": 1},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: models.save_tiny(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


def opened(adapter, base):
    """The spec, and a source of the adapter's values."""
    spec = read_spec(base).with_lora(PeftConfig.read(adapter).lora(read_spec(base)))
    (file := AdapterFile(adapter)).check(spec)
    return spec, AdapterStart(Pretrained(base), file, 0)


def expert_gradients(model):
    """PEFT's gradients under our names and in our shapes, by PEFT's own view of each expert."""
    from peft.tuners.lora.layer import ParamWrapper

    found = {
        name: grad for name, grad in lora.peft_gradients(model).items() if "experts" not in name
    }
    for name, module in model.base_model.model.named_modules():
        if isinstance(module, ParamWrapper) and "experts" in name:
            for matrix in (module.lora_A.default, module.lora_B.default):
                matrix.weight.data = matrix.weight.grad
            b, a, _ = module.get_delta_factors("default")
            name = f"{name.removesuffix('.base_layer')}.{module.parameter_name}"
            found |= {f"{name}.lora_A.weight": a.detach(), f"{name}.lora_B.weight": b.detach()}
    return found


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([[1, 4, 9, 5, 7, 12, 3, 8, 6]])).logits


CASES = [(f, "all", p) for f in FAMILIES for p in PLANS]
CASES += [("qwen3_moe", t, "tp2 ep2, recomputed") for t in TARGETS if t != "all"]


@pytest.mark.parametrize(
    ("family", "targets", "plan"),
    [pytest.param(*each, marks=() if each == CASES[1] else soak) for each in CASES],
)
def test_dpo_has_the_loss_and_gradient_of_peft(ranks, bases, tmp_path, family, targets, plan):
    adapter = lora.save_adapter(tmp_path / "adapter", bases[family], **TARGETS[targets])
    keys = lora.one_step_keys(tmp_path) | {"algorithm": "dpo", "models.actor.path": adapter}
    run = train(ranks, tmp_path / "run", keys, {"rest": PLANS[plan]})
    model = lora.load_adapter(adapter, bases[family])
    (loss := lora.dpo_loss(model)).backward()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-4)
    ours, theirs = run.saved("actor", "exp_avg"), expert_gradients(model)
    assert ours.keys() == theirs.keys()
    errors = [difference({name: ours[name]}, {name: theirs[name]}) for name in ours]
    print(f"loss {abs(run.column('loss')[0] - loss.item()):.1e}, gradient {max(errors):.1e}")
    assert max(errors) < 1e-4


@soak
def test_grpo_gives_one_result_when_adapters_move_between_splits(ranks, bases, tmp_path):
    keys = lora.one_step_keys(tmp_path) | {
        "algorithm": "grpo",
        "models.actor.path": lora.save_adapter(tmp_path / "adapter", bases["mixtral"]),
        "reward.fn": "letters",
        "generation.max_new_tokens": 6,
        "generation.samples_per_prompt": 3,
        "train.steps": 2,
        "train.lr": 1e-2,
        "train.eps": 1e-3,
    }
    plan = {"actor_gen": at(dp=2, tp=2, ep=2), "rest": at(dp=3, ep=3)}
    alone, spread = train(ranks, tmp_path / "one", keys), train(ranks, tmp_path / "4", keys, plan)
    assert_same_result(spread, alone, ["actor"], steps=[2])
    assert all(alone.column("grad_norm"))


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_reads_an_export_as_the_adapter_it_came_from(bases, tmp_path, family, targets):
    base, export = bases[family], tmp_path / "export"
    adapter = lora.save_adapter(tmp_path / "adapter", base, **TARGETS[targets])
    spec, source = opened(adapter, base)
    write_adapter(export, spec, source)
    (export / ADAPTER_CONFIG).write_text(json.dumps(adapter_config(spec, str(base))))
    torch.testing.assert_close(*(load_file(each / ADAPTER_WEIGHTS) for each in (export, adapter)))
    ours, theirs = (lora.load_adapter(each, base) for each in (export, adapter))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert logits(ours).equal(logits(theirs)) and opened(export, base)[0] == spec


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_asks_for_the_adapters_that_peft_makes(bases, tmp_path, family):
    spec, _ = opened(lora.save_adapter(tmp_path, bases[family]), bases[family])
    assert spec == spec.base.with_lora(Lora(rank=3, alpha=5))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_for_each_expert_is_read_as_their_sum_of_products(bases, tmp_path, family):
    """PEFT wrote those while transformers had a module for each expert."""
    base, tensors = bases[family], {}
    experts = read_spec(base).experts
    prefix, names = f"base_model.model.model.layers.0.{experts.module}", experts.stored_names
    sizes = [(experts.width, experts.hidden)] * 2 + [(experts.hidden, experts.width)]
    for n in range(experts.count):
        for name, (outputs, inputs) in zip(names, sizes, strict=True):
            tensors[f"{prefix}.experts.{n}.{name}.lora_A.weight"] = torch.randn(2, inputs)
            tensors[f"{prefix}.experts.{n}.{name}.lora_B.weight"] = torch.randn(outputs, 2)
    save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "target_modules": names, "layers_to_transform": 0}
    (tmp_path / ADAPTER_CONFIG).write_text(json.dumps(config))
    spec, source = opened(tmp_path, base)
    # In two parts, the first of which ends inside an expert.
    held = {
        p.param.role: torch.cat([source.read(p, 0, 101), source.read(p, 101, p.size)]).view(p.shape)
        for p in trained_slices(spec)
    }
    for role, parts in (("gate_up", names[:2]), ("down", names[2:])):
        for n, product in enumerate(held[f"{role}_lora_b"] @ held[f"{role}_lora_a"]):
            modules = (f"{prefix}.experts.{n}.{name}" for name in parts)
            each = [tensors[f"{m}.lora_B.weight"] @ tensors[f"{m}.lora_A.weight"] for m in modules]
            torch.testing.assert_close(product, torch.cat(each))
    del tensors[f"{prefix}.experts.3.{names[1]}.lora_A.weight"]
    save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
    with pytest.raises(InputError, match=f"lacks .*experts.3.{names[1]}"):
        opened(tmp_path, base)


def test_half_of_a_fused_weight_and_a_rank_of_its_own_are_refused(bases):
    spec = read_spec(bases["mixtral"])
    with pytest.raises(ValueError, match="w1 and w3 are one weight"):
        spec.with_lora(Lora(rank=2, targets=("w1", "w2")))
    config = PeftConfig(target_parameters=["gate_up_proj"], rank_pattern={"gate_up_proj": 16})
    with pytest.raises(ValueError, match=r"rank_pattern.*gate_up_proj a rank or a scale"):
        config.lora(spec)
