"""The doctor on the test cluster."""

import json

import pytest

from tests.support.cluster import running_cluster
from tests.support.launches import QUICK, launch, toolkit


@pytest.mark.soak
def test_the_doctor_proves_the_site_and_writes_a_site_file_that_launches_use(own_cache, tmp_path):
    keys = ("cluster.device=cpu", "cluster.devices_per_node=1", "cluster.poll_seconds=1")
    with running_cluster(INTERFACES=32):
        result = json.loads(toolkit("doctor", *keys, f"run_dir={tmp_path}", "json=true").stdout)
        site = {"RESHARD_SITE": str(tmp_path / "site")}
        script = launch(*QUICK, "dry_run=true", env=site).stdout
    found = {each["topic"]: each for each in result["findings"]}
    assert {each["verdict"] for each in found.values()} == {"ok"}
    assert "2 usable nodes, 4 × h100" in found["partition"]["text"]
    assert "node1, node2" in found["MPI"]["text"] and "the same" in found["plans"]["text"]
    assert {"teardown", "kernels", "learning", "decoding", "step time", "memory"} < found.keys()
    assert "--partition=gpu" in script and "--mpi=pmi2" in script
