"""GRPO's kin, distillation and the shared options, against TRL and against plain formulas."""

from collections import defaultdict
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from conf.compose import compose
from conf.errors import InputError
from conf.shared_options import SharedOptions
from runtime.algorithms import distill, grpo, ppo
from runtime.algorithms.maths import overlong_penalty
from runtime.devices.live_tensors import LiveTensors
from runtime.importance import DecoupledLoss
from runtime.kernels.logprobs import Softmax
from search.plan.graph_config import build_graph
from tests.support import models
from tests.support.references import PROMPTS, gradients_of, tokens, trl_trainer
from tests.support.runs import difference
from toolkit import Batch, Output

LIMIT = 9
GSPO = {
    "importance_sampling_level": "sequence",
    "loss_type": "grpo",
    "epsilon": 3e-4,
    "epsilon_high": 4e-4,
}
CISPO = {"loss_type": "cispo", "epsilon_high": 1.3}
MASKED, BONUS = {"mask_truncated_completions": True}, {"entropy_coef": 0.3}
# An algorithm with its options, and TRL's settings for the same.
CASES = {
    "dapo": {"epsilon_high": 0.28},
    "dapo dual_clip=1.4 mask_cut_off=true entropy_coef=0.3 correction=mask": {
        "epsilon_high": 0.28,
        "delta": 1.4,
        **MASKED,
        **BONUS,
    },
    "gspo": GSPO,
    "gspo kl_coef=0.1 mask_cut_off=true entropy_coef=0.3 correction=truncate": GSPO
    | MASKED
    | BONUS,
    "gspo dual_clip=1.05": {**GSPO, "delta": 1.05},
    "cispo ratio_cap=1.3": CISPO,
    "cispo ratio_cap=1.3 kl_coef=0.1 correction=truncate": CISPO,
    "grpo kl_coef=0.1 correction=truncate": {},
    "grpo kl_coef=0.1 correction=mask": {},
    "grpo kl_coef=0 divide_by_max_length=true scale_by_std=false entropy_coef=0.3": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        **BONUS,
    },
}


def configured(case, *keys):
    name, *options = case.split()
    return compose([f"algorithm={name}", *(f"algorithm.{each}" for each in options), *keys])


def mean_of(found):
    return found.total / found.count


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("actor"), eos_token_id=[2, 13, 14, 15])


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_match_trl_on_the_batch_that_trl_drew(tmp_path, actor, case):
    from trl.rewards import get_soft_overlong_punishment

    answers = []

    def reward(completion_ids, **_):
        answers[:] = completion_ids
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    config = configured(
        f"{case} correction_cap=1.5 correction_floor=0.7",
        *("train.epochs=2", f"generation.max_new_tokens={LIMIT}"),
    )
    call = build_graph(config).calls["actor_train"]
    correction, module = call.correction, import_module(config.algorithm["module"])
    settings = {"num_generations": 3, "max_completion_length": LIMIT, **CASES[case]}
    settings["beta"] = config.options["kl_coef"]
    if weighted := correction.mode != "none":
        settings["vllm_importance_sampling_mode"] = f"token_{correction.mode}"
        settings["vllm_importance_sampling_clip_max"] = 1.5
        settings["vllm_importance_sampling_clip_min"] = correction.floor or None
    rewards = [reward, *[get_soft_overlong_punishment(LIMIT, 2)] * case.startswith("dapo")]
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    trainer = trl_trainer("GRPO", tmp_path, actor, rows, 12, settings, reward_funcs=rewards)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    drawn = trainer._generate_and_score_completions([row for row in rows for _ in range(3)])

    model, lengths = models.load(actor), [len(answer) for answer in answers]
    output = models.outputs(model, [tokens(each) for each in PROMPTS for _ in range(3)], answers)
    keys = {"reward": torch.tensor(reward(answers)), "ended": drawn["completion_mask"].any(1)}
    assert min(lengths) < LIMIT == max(lengths) and keys["ended"].all() != ("mask_cut" in case)
    assert keys["ended"].sum() >= 6
    # As if the actor had moved since, so that the clips bind and the KL is not zero.
    names = {correction.sampler: "sampling", "old_logprobs": "old", "ref_logprobs": "ref"}
    for key, name in names.items():
        keys[key] = output.logprobs.detach() + 0.3 * torch.randn(sum(lengths))
        drawn[f"{name}_per_token_logps"] = pad_sequence(keys[key].split(lengths), True)
    trainer.use_vllm = weighted  # Only the loss runs from here on, and it needs no vLLM.
    (expected := trainer.compute_loss(trainer.model, drawn)).backward()

    common = {"lengths": torch.tensor(lengths), "samples_per_row": 3, "options": config.options}
    keys |= module.advantages(Batch(keys=keys, **common))
    batch = Batch(keys={key: keys[key] for key in call.reads}, **common)
    found = DecoupledLoss(correction, range(12))(module.loss, range(12), batch, output)
    (loss := mean_of(found["loss"])).backward()
    assert 0 < mean_of(found["clip_share"]) < 1
    assert not weighted or 0 < mean_of(found["capped_share"]) < 0.5
    errors = abs(loss / expected - 1).item(), difference(*map(gradients_of, (model, trainer.model)))
    print(f"{case}: the loss differs by {errors[0]:.0e}, and its gradient by {errors[1]:.0e}")
    assert max(errors) < 1e-4


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_distillation_has_trls_gradient_and_the_reverse_kl_as_its_loss():
    """Without its position weights, TRL's IW-OPD is on-policy distillation on sampled tokens."""
    from trl.experimental.iw_opd import IWOPDTrainer

    torch.manual_seed(0)
    logits, targets = torch.randn(3, 5, 16, requires_grad=True), torch.randint(16, (3, 5))
    teacher, real = -3 * torch.rand(3, 5), torch.arange(5) < torch.tensor([[5], [1], [3]])
    settings = {"temperature": 1.0, "iw_opd_gamma": 0.0, "iw_opd_epsilon": 1e-8}
    metrics = {"train": defaultdict(list)}
    trainer = SimpleNamespace(**settings, model=torch.nn.Module(), _metrics=metrics)
    labels = targets.masked_fill(~real, -100)
    theirs = IWOPDTrainer._compute_iw_opd_loss(trainer, logits, targets, labels, teacher)

    logprobs = torch.distributions.Categorical(logits=logits).log_prob(targets)[real]
    keys = {"old_logprobs": logprobs.detach(), "teacher_logprobs": teacher[real]}
    batch = Batch(keys=keys, lengths=real.sum(1), options={"clip": 0.2})
    found = distill.loss(batch, Output(logprobs=logprobs, entropy=logprobs))
    gradients = [torch.autograd.grad(each, logits) for each in (mean_of(found["loss"]), theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)
    for name in ("loss", "teacher_kl"):
        torch.testing.assert_close(mean_of(found[name]), (logprobs - teacher[real]).mean())


def test_ppos_options_match_plain_formulas():
    case = "ppo dual_clip=3 mask_cut_off=true overlong_penalty=2 overlong_tokens=4 lam=1 kl_coef=0"
    options = configured(
        f"{case} normalize_advantages=false", "generation.max_new_tokens=5"
    ).options
    keys = {"reward": torch.tensor([1.0, 0, 1]), "ended": torch.tensor([True, True, False])}
    keys |= {"old_values": torch.zeros(8), "old_logprobs": torch.zeros(8)}
    common = {"lengths": torch.tensor([1, 2, 5]), "options": options}
    keys |= ppo.advantages(Batch(keys=keys, **common))
    assert keys["returns"].tolist() == [1, -0.5, -0.5, *[-1] * 5]
    assert keys["scored"].tolist() == [True] * 3 + [False] * 5
    logprobs = torch.tensor([4.0, 2, 4, *[1] * 5]).log().requires_grad_()
    found = ppo.actor_loss(Batch(keys=keys, **common), Output(logprobs=logprobs, entropy=logprobs))
    found["loss"].total.backward()
    assert mean_of(found["loss"]).item() == pytest.approx((-1.2 + 0.5 * 2 + 0.5 * 3) / 3)
    assert logprobs.grad.tolist() == pytest.approx([0, 1, *[0] * 6])


@pytest.mark.parametrize(("limit", "buffer"), [(1, 1), (6, 1), (256, 64), (20480, 4096)])
def test_the_overlong_penalty_spares_all_but_the_last_tokens_of_any_limit(limit, buffer):
    penalty = overlong_penalty(torch.arange(limit + 1), limit, SharedOptions(overlong_penalty=1))
    assert (penalty > 0).sum() == buffer and penalty[-1] == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("cispo dual_clip=3", "dual_clip is not an option of cispo"),
        ("ppo divide_by_max_length=true", "is not an option of ppo"),
        ("gspo dual_clip=1", "dual_clip=1 must be above 1"),
        ("dapo mask_cut_off=no", "must be true or false"),
        ("dapo overlong_tokens=4096", "overlong_tokens=4096 is over generation.max_new_tokens=256"),
        ("distill", "models.teacher.path is not set"),
    ],
)
def test_a_wrong_option_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        build_graph(configured(case))


def test_a_module_that_builds_on_grpo_keeps_its_own_entropy_coef_until_it_asks_for_ours(tmp_path):
    (tmp_path / "algorithm").mkdir()
    (tmp_path / "algorithm/mine.py").write_text("from runtime.algorithms.grpo import *")
    (tmp_path / "algorithm/mine.yaml").write_text(
        "# @package _global_\ndefaults: [grpo, _self_]\n"
        "algorithm: {name: mine, module: mine.py, entropy_coef: 0.5, kl_coef: 0}\n"
    )
    keys = {
        "old_logprobs": torch.zeros(2),
        "advantages": torch.ones(1),
        "scored": torch.ones(1) > 0,
    }
    output = Output(logprobs=torch.zeros(2), entropy=torch.ones(2))
    for opt_in, loss in [([], -1), (["algorithm.shared_options.for_module=null"], -1.5)]:
        options = compose(["algorithm=mine", *opt_in], [tmp_path]).options
        found = grpo.loss(Batch(keys=keys, lengths=torch.tensor([2]), options=options), output)
        assert mean_of(found["loss"]) == loss


def test_the_gradient_of_the_entropy_needs_no_more_memory_than_is_planned():
    """The planner counts two fp32 copies of the logits for the plain kernel, whatever the loss."""
    live, by_token = LiveTensors(), torch.ones(8)
    with live.watching():
        softmax = Softmax(torch.randn(8, 4096), by_token.long(), 0.7)
        softmax.statistics(entropy=True, keep=True)
        forward = live.take_peak()
        softmax.gradient(*[by_token] * 4, torch.bfloat16)
    assert live.take_peak() <= forward < 2.01 * 8 * 4096 * 4
