from dataclasses import replace

import numpy as np
import pytest
import torch

from runtime.algorithms import sft
from runtime.distributed.group import Group
from runtime.generation.sequence import sequence_seed
from runtime.kernels.sample import sample
from runtime.kernels.sampling_params import SamplingParams
from runtime.kernels.truncation import keep_top_k, keep_top_p
from runtime.model.sublayers import ParallelAttention
from tests.support import models, stages
from tests.support.runs import difference

ALONE = Group(range(1))
PROMPTS = [[1, *range(4, 4 + n)] for n in (0, 40, 16, 15)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("model"), vocab_size=300)


@pytest.fixture
def loaded(folder):
    mesh = stages.local_mesh("runtime.poison=true")
    return stages.load_weights(folder, mesh), mesh


@pytest.fixture
def block_inputs(monkeypatch):
    """The number of tokens in each pass through the first block."""
    seen, heads = [], ParallelAttention.heads

    def counting(attention, x, *rest):
        seen.extend([len(x)] * (attention.layer == 0))
        return heads(attention, x, *rest)

    monkeypatch.setattr(ParallelAttention, "heads", counting)
    return seen


@pytest.mark.parametrize("varies", ["sample", "position"])
def test_tokens_are_drawn_with_the_softmaxs_probabilities(varies):
    count, logits = 20_000, torch.randn(300, generator=torch.Generator().manual_seed(0))
    numbers = torch.arange(count)
    keys = torch.tensor(
        [sequence_seed(0, 1, "gen", n * (varies == "sample")) for n in range(count)]
    )
    sampling = SamplingParams(max_new_tokens=1, temperature=1.3, logprob_temperature=1.3)
    positions = numbers * (varies == "position")
    tokens, logprobs = sample(
        logits.expand(count, -1), keys, positions, sampling, range(300), ALONE
    )
    expected = (logits / 1.3).softmax(0)
    torch.testing.assert_close(logprobs, expected.log()[tokens])
    chi_squared = (
        (tokens.bincount(minlength=300) - count * expected) ** 2 / (count * expected)
    ).sum()
    assert 220 < chi_squared < 390  # 299 degrees of freedom


def test_top_k_and_top_p_keep_what_transformers_keeps():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = 3 * torch.randn(50, 1000, generator=torch.Generator().manual_seed(0))
    for k in (1, 40):
        assert keep_top_k(logits, k, ALONE).equal(TopKLogitsWarper(k)(None, logits))
    for p in (0.01, 0.5, 0.95):
        assert keep_top_p(logits, p, ALONE).equal(TopPLogitsWarper(p)(None, logits))


def test_stored_logprobs_are_scaled_by_the_temperature_and_not_truncated(folder, loaded):
    ends = tuple(range(100, 200))
    settings = {"temperature": 0.5, "logprob_temperature": 0.5, "top_k": 9, "end_tokens": ends}
    answers = stages.sample(*loaded, PROMPTS, 4, max_new_tokens=20, min_new_tokens=3, **settings)
    model = models.load(folder).requires_grad_(False)
    assert min(len(answer.tokens) for answer in answers) == 4
    for answer in answers:
        assert not set(answer.tokens[:-1]) & set(ends)
        expected = models.logprobs(model, answer.prompt.tolist(), answer.tokens, 0.5)
        np.testing.assert_allclose(answer.logprobs, expected, atol=1e-4)


def test_a_small_cache_changes_no_token_and_finished_answers_leave(loaded, block_inputs):
    settings = {"each": 5, "max_new_tokens": 40, "end_tokens": tuple(range(100, 120))}
    roomy = stages.sample(*loaded, PROMPTS, **settings)
    prefill, *steps = block_inputs
    assert prefill == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert steps[0] == 20 and steps[-1] < 10
    for cache_tokens in (1, 200):
        block_inputs.clear()
        tight = stages.sample(*loaded, PROMPTS, cache_tokens=cache_tokens, **settings)
        assert [answer.tokens for answer in tight] == [answer.tokens for answer in roomy]
        assert np.median(block_inputs) <= 8


def test_a_groups_prompt_is_computed_once_and_logits_come_in_chunks(loaded, block_inputs):
    weights, mesh = loaded
    rows = [(PROMPTS[1], [[5] * 9, [6, 7], [8] * 30])]

    def gradient():
        masks = [np.ones(len(answer), bool) for answer in rows[0][1]]
        readout, units = stages.readout_of(rows, fn=sft.loss, response_mask=masks)
        return stages.gradients(weights, mesh, readout, [units])[1]

    whole = gradient()
    assert block_inputs == [41 + 8 + 1 + 29]
    mesh.device.sizes = replace(mesh.device.sizes, logit_tokens=12)
    with torch.profiler.profile(record_shapes=True) as profile:
        chunked = gradient()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert max(s[0] for s in shapes if s[1:] == [300] and s[0] != weights.spec.hidden) == 12
    assert difference(chunked, whole) < 1e-5
