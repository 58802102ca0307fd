"""The main job on the fused kernels, in Triton's interpreter, on the test cluster."""

import shutil

import pytest

from runtime.folder import RunFolder
from search.plan.kernels import TRITON_OPERATIONS
from tests.support.cluster import running_cluster
from tests.support.launches import LENGTH_REWARD, document, launch
from tests.support.runs import Finished, difference
from tests.support.shared import shared_data


@pytest.fixture(scope="module")
def cluster(own_cache):
    with running_cluster() as running:
        yield running


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_grpo_on_triton_gives_the_tokens_and_gradients_of_torch(cluster, smollm, tmp_path):
    (tmp_path / "reward.py").write_text(LENGTH_REWARD)
    keys = (
        *("cluster=slurm", "cluster.poll_seconds=1", "cluster.nodes=2", "wait=true"),
        *("cluster.devices_per_node=1", "search.seconds=10", "algorithm=grpo"),
        *(f"models.actor.path={smollm}", f"data.path={shared_data('gsm8k/train.jsonl')}"),
        f"reward.fn=[gsm8k,{tmp_path}/reward.py:length]",
        *("train.steps=2", "train.batch_size=2", "train.beta1=0", "checkpoint.every_steps=1"),
        *("generation.max_new_tokens=16", "generation.samples_per_prompt=4"),
    )
    runs = {}
    for kernels in ("triton", "torch"):
        said = launch(*keys, f"runtime.kernels={kernels}", f"run_dir={tmp_path / kernels}").said
        print(said)
        assert "Submitted profiling job" in said and "warning" not in said
        run = runs[kernels] = Finished(RunFolder(tmp_path / kernels))
        for path in (run.folder.kernels, run.folder.profile):
            assert {document(path)["kernels"][each] for each in TRITON_OPERATIONS} == {kernels}
    assert runs["triton"].samples == runs["torch"].samples != []
    for step in (1, 2):
        gap = difference(*(run.saved("actor", "exp_avg", step) for run in runs.values()))
        print(f"step {step}: the gradients are {gap:.1e} apart")
        assert gap < 1e-3
    for run in runs.values():
        shutil.rmtree(run.folder.checkpoints)
