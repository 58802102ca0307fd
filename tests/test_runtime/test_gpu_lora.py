"""LoRA on a real GPU, where cuBLAS adds to strided views in place."""

import numpy as np
import pytest

from runtime.algorithms import sft
from runtime.generation.cuda_graphs import CudaGraphs
from tests.support import lora, models, stages
from tests.support.runs import difference

pytestmark = pytest.mark.gpu

ROWS = [([1, *range(4, 90)], [[4, 5, 6, 7, 8], [9], [10, 11, 2]])]


@pytest.fixture(scope="module", params=[1, 3, 16])
def folders(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = models.save_tiny(folder / "base", "qwen3", vocab_size=300, head_dim=32)
    return base, lora.save_adapter(folder / "adapter", base, r=request.param, lora_alpha=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_gradient_is_pefts(folders, dtype, tolerance):
    mesh = stages.local_mesh("cluster.device=cuda", f"runtime.dtype={dtype}")
    [(prompt, answers)], model = ROWS, lora.load_adapter(*folders[::-1])
    masks = [np.ones(len(answer), bool) for answer in answers]
    readout, units = stages.readout_of(ROWS, fn=sft.loss, response_mask=masks)
    _, ours = stages.gradients(lora.adapted_weights(mesh, *folders), mesh, readout, [units])
    total = sum(models.logprobs(model, prompt, answer).sum() for answer in answers)
    (-total / sum(map(len, answers))).backward()
    assert difference(ours, lora.peft_gradients(model)) < tolerance


def test_captured_decoding_gives_pefts_logprobs(folders):
    mesh = stages.local_mesh("cluster.device=cuda")
    weights, graphs = lora.adapted_weights(mesh, *folders), CudaGraphs(mesh)
    model = lora.load_adapter(*folders[::-1]).requires_grad_(False)
    for answer in stages.sample(weights, mesh, [ROWS[0][0]], 3, None, graphs, max_new_tokens=30):
        expected = models.logprobs(model, answer.prompt.tolist(), answer.tokens)
        np.testing.assert_allclose(answer.logprobs, expected, atol=0.15)
