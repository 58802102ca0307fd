"""`Batch` and the built-in losses never read a value back from the device."""

from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from conf.compose import compose
from runtime.samples import Results, Samples
from search.plan.graph import Call, Kind
from search.plan.graph_config import build_graph
from toolkit import Batch, Output

LENGTHS = [3, 1, 4, 2]
SAMPLES = range(len(LENGTHS))
GROUP_KEYS = ("advantages", "scored", "ended", "mean_length")
# A meta tensor has no values, so whatever would sync with the host raises.
META = SimpleNamespace(tensor=lambda values: torch.from_numpy(values).to("meta"))


def meta_batch(call, options=None, by_sample=()):
    def column(key):
        dtype = bool if key in ("scored", "ended", "response_mask") else np.float32
        return {n: np.ones(1 if key in by_sample else LENGTHS[n], dtype) for n in SAMPLES}

    columns = {key: column(key) for key in (*call.inputs, "old_logprobs")}
    return Samples(call=call, prompts={}, columns=columns, options=options).batch(SAMPLES, META)


@pytest.mark.parametrize(
    ("keys", "by_sample"),
    [
        ("algorithm=ppo algorithm.entropy_coef=0.1", ()),
        ("algorithm=grpo", GROUP_KEYS),
        ("algorithm=grpo algorithm.average=sequence", GROUP_KEYS),
        ("algorithm=dapo algorithm.dual_clip=3", GROUP_KEYS),
        ("algorithm=gspo algorithm.mask_cut_off=true algorithm.entropy_coef=0.1", GROUP_KEYS),
        ("algorithm=cispo algorithm.divide_by_max_length=true", GROUP_KEYS),
        ("algorithm=distill models.teacher.path=tiny", ()),
        ("algorithm=remax", ("reward", "greedy_reward")),
        ("algorithm=dpo", ()),
        ("algorithm=rm", ()),
        ("algorithm=sft", ()),
    ],
)
def test_a_loss_runs_forward_and_backward_on_meta_tensors(keys, by_sample):
    config = compose(keys.split())
    graph, module = build_graph(config), import_module(config.algorithm["module"])
    for call in (graph.calls[name] for name in graph.trained.values()):
        batch = meta_batch(call, config.options, by_sample)
        hidden = torch.empty(sum(LENGTHS), device="meta", requires_grad=True)
        output = Output(logprobs=hidden, entropy=hidden, values=hidden, score=hidden[: len(batch)])
        returned = getattr(module, call.fn)(batch, output)
        Results(call).add(SAMPLES, LENGTHS, returned)
        returned["loss"].total.backward()
        assert hidden.grad.shape == hidden.shape


def test_every_method_runs_on_meta_tensors_also_after_replace():
    batch = replace(meta_batch(Call(name="probe", kind=Kind.INFER)), samples_per_row=2)
    values = torch.empty(sum(LENGTHS), device="meta", requires_grad=True)
    by_token = batch.unpad(batch.pad(values)) + batch.per_token(batch.mean(values))
    batch.by_row(batch.sum(by_token) + values[batch.last_tokens]).sum().backward()
    assert batch.pad(values).shape == (4, 4) and values.grad.shape == values.shape


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_padding_and_its_gradient_are_those_of_pad_sequence(lengths):
    batch = Batch(keys={}, lengths=torch.tensor(lengths))
    values = torch.arange(1.0, sum(lengths) + 1, requires_grad=True)
    padded = batch.pad(values)
    assert torch.equal(padded, pad_sequence(values.split(lengths), batch_first=True))
    assert torch.equal(batch.unpad(padded), values)
    batch.sum(values).backward(weights := torch.arange(float(len(lengths))))
    assert torch.equal(values.grad, batch.per_token(weights))


def test_replacing_the_lengths_leaves_no_stale_sizes():
    columns = {"response": {n: np.ones(LENGTHS[n]) for n in SAMPLES}}
    call = Call(name="probe", kind=Kind.INFER)
    batch = Samples(call=call, prompts={}, columns=columns).batch(SAMPLES)
    assert batch.sum(torch.ones(10)).tolist() == LENGTHS
    assert replace(batch, lengths=torch.tensor([5, 2])).sum(torch.ones(7)).tolist() == [5, 2]
