"""Which communicators a rank makes, warms, uses and destroys.

The NCCL path runs on torch's fake process group, so these tests show its calls and no more.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from conf.compose import compose
from runtime.distributed.network import PATIENCE, Network
from search.plan.groups import call_groups, large_collectives, loading_groups
from search.plan.plan import Plan
from tests.support import stages, traffic
from tests.support.fake_backend import fake_world
from tests.support.models import save_tiny
from tests.support.planning import on_h100
from tests.support.runs import at, train

LARGE = 32 << 20
# The planner's, for a 70B actor with an 8B critic and reward model: first device, dp, tp and pp.
CALLS = ("actor_gen", "reward_inf", "ref_inf", "actor_train", "critic_inf", "critic_train")
PLANS = {
    ("ppo", 128): "0,15,8,1 48,80,1,1 0,16,2,4 0,8,2,8 0,16,1,8 120,2,1,4",
    ("ppo", 1024): "0,120,8,1 0,1024,1,1 0,64,2,8 0,64,4,4 64,240,1,4 960,32,1,2",
    ("grpo", 128): "0,16,8,1 0,128,1,1 0,32,2,2 0,8,2,8",
    ("grpo", 1024): "0,128,8,1 0,1024,1,1 0,256,2,2 0,128,2,4",
}


def planned(algorithm, size):
    graph = on_h100(f"algorithm={algorithm} models.reward.path=llama-3.2-1b").graph
    layouts = [at(*map(int, each.split(","))) for each in PLANS[algorithm, size].split()]
    return graph, Plan(calls=dict(zip(CALLS, layouts, strict=False)))


@contextmanager
def faked(rank, size, per_node=8, backend="nccl"):
    """One rank of a large job. `log` has its traffic; the other lists, what it made and ended."""
    device, new_group, destroy = (
        stages.local_mesh().device,
        dist.new_group,
        dist.destroy_process_group,
    )
    seen = SimpleNamespace(splits=[], created=[], destroyed=[], limited_at=[])

    def split(split_ranks, timeout):
        assert timeout == PATIENCE
        assert sum(map(len, split_ranks)) == len(set().union(*split_ranks))
        seen.splits.append(split_ranks)
        own = next((ranks for ranks in split_ranks if rank in ranks), None)
        seen.created += [own] if own else []
        return own and new_group(own)

    def destroyed(group=None):
        seen.destroyed.append(group and dist.get_process_group_ranks(group))
        destroy(group)

    with (
        fake_world(size, rank),
        patch.object(dist, "split_group", autospec=True, side_effect=split),
        patch.object(dist, "new_group", wraps=new_group) as seen.new_group,
        patch.object(dist, "destroy_process_group", destroyed),
        traffic.recording() as seen.log,
    ):
        device.place, device.backend = torch.device("meta"), backend
        device.limit_memory = lambda: seen.limited_at.append(len(seen.log))
        yield Network(device, rank, size, devices_per_node=per_node), seen


@pytest.mark.parametrize(("algorithm", "size"), PLANS)
def test_a_plan_s_groups_take_a_few_splits_which_all_ranks_make_alike(algorithm, size):
    graph, plan = planned(algorithm, size)
    kept, loading, by_rank = call_groups(graph, plan), loading_groups(graph, plan), []
    for rank in (0, size - 1):
        with faked(rank, size) as (network, seen):
            network.connect(kept, collectives=())
            with network.temporary_groups(loading):
                for ranks in (each for each in kept | loading if rank in each):
                    assert dist.get_process_group_ranks(network.group(ranks).handle) == list(ranks)
            seen.new_group.assert_not_called()
            by_rank.append(seen.splits)
    print(f"{algorithm} on {size}: {len(kept - {range(size)})} groups, {len(by_rank[0])} splits")
    assert by_rank[0] == by_rank[1]
    assert len(by_rank[0]) <= 10


def test_groups_are_destroyed_newest_first_and_those_for_loading_at_once():
    graph, plan = planned("ppo", 128)
    with faked(50, 128) as (network, seen):
        network.connect(call_groups(graph, plan), collectives=())
        kept = len(seen.created)
        with network.temporary_groups(loading_groups(graph, plan)):
            assert not seen.destroyed
        assert seen.destroyed == seen.created[kept:][::-1] and len(seen.destroyed) == 2
        network.close()
        assert seen.destroyed == [*seen.created[::-1], None] and not dist.is_initialized()


@pytest.mark.filterwarnings("ignore:.*_tensor. is deprecated")
def test_nccl_takes_its_buffers_for_what_each_group_will_run_before_memory_is_limited():
    graph, plan = planned("grpo", 128)
    with faked(0, 128) as (network, seen):
        network.connect(call_groups(graph, plan), [1, 16], large_collectives(graph, plan))
    assert seen.limited_at == [len(seen.log)]
    sizes = [
        (name, ranks, size * len(ranks) if name == "reduce_scatter_tensor" else size)
        for name, ranks, size in seen.log
        if name != "batch"
    ]
    large = {(name, ranks) for name, ranks, size in sizes if size >= LARGE}
    assert large == {(name, ranks) for name, ranks, size in sizes if 4 < size <= 1024}
    node, pair, dp, world = map(tuple, (range(8), range(2), range(0, 16, 2), range(128)))
    gather, broadcast = "all_gather_into_tensor", "broadcast from 0"
    assert large == {
        *((name, tp) for name in ("all_reduce", gather) for tp in (node, pair)),
        *((name, dp) for name in ("reduce_scatter_tensor", gather, broadcast)),
        *((name, world) for name in (gather, broadcast)),
    }
    batches = [entry[1:] for entry in seen.log if entry[0] == "batch"]
    for ranks, peer in ((node, 1), (world, 16)):
        for size in (4, LARGE):
            assert (ranks, [(False, peer, size), (True, peer, size)]) in batches


def test_gloo_is_warmed_with_a_few_bytes():
    with faked(0, 16, backend="gloo") as (network, seen):
        network.connect([range(2)], [1, 8])
    assert [size for name, _, size in seen.log if name != "batch"] == [4, 4, 4]
    assert {t[2] for name, _, each in seen.log if name == "batch" for t in each} == {4}


def test_a_group_with_a_node_s_ranks_shares_its_communicator():
    with faked(9, 16) as (network, seen):
        network.connect([range(8, 16)], collectives=())
    assert seen.created == [list(range(8, 16))]


def exchange_with_all(mpi, per_node):
    from runtime import bootstrap

    keys = [f"cluster.nodes={mpi.size // per_node}", f"cluster.devices_per_node={per_node}"]
    world = bootstrap.start(compose(keys), mpi)
    others = [rank for rank in range(world.size) if rank != world.rank]
    world.network.connect([], others)
    sends = [(torch.tensor([world.rank, peer, n]), peer) for peer in others for n in range(2)]
    receives = [(torch.zeros_like(tensor), peer) for tensor, peer in sends]
    with traffic.recording() as log:
        world.network.exchange(sends, receives)
    world.barrier()
    world.close()
    return [tensor.tolist() for tensor, _ in receives], log


@pytest.mark.parametrize("per_node", [1, 2, 4])
def test_traffic_within_a_node_goes_over_the_node_s_communicator(ranks, per_node):
    received, logs = zip(*ranks.run(4, exchange_with_all, per_node), strict=True)
    traffic.replay(logs)
    for rank, log in enumerate(logs):
        others = {0, 1, 2, 3} - {rank}
        assert received[rank] == [[peer, rank, n] for peer in sorted(others) for n in range(2)]
        used = [(ranks, {peer for _, peer, _ in transfers}) for _, ranks, transfers in log]
        node, near = (rank & 2, rank | 1), {rank ^ 1}
        split = [((0, 1, 2, 3), others - near), (node, near)]
        assert used == (split if per_node == 2 else [((0, 1, 2, 3), others)])


@pytest.mark.soak
def test_pipelines_and_reallocations_over_both_communicators_never_deadlock(ranks, tmp_path):
    keys = {"models.actor.path": save_tiny(tmp_path / "actor", num_hidden_layers=4)}
    keys |= {"cluster.nodes": 2, "runtime.bucket_mb": 0.01, "generation.max_new_tokens": 6}
    keys |= {
        "train.steps": 2,
        "train.batch_size": 8,
        "data.path": "letters",
        "reward.fn": "letters",
    }
    plan = {"actor_gen": at(pp=4), "critic_inf": at(dp=4), "rest": at(tp=2, pp=2)}
    assert min(train(ranks, tmp_path / "run", keys, plan).column("realloc_bytes")) > 0


WORLD, NODE = (0, 1, 2), (0, 1)


def batch(ranks, sending, peer):
    return "batch", ranks, [(sending, peer, 4)]


def test_the_replay_refuses_ends_on_different_communicators():
    traffic.replay([[batch(NODE, True, 1)], [batch(NODE, False, 0)]])
    with pytest.raises(AssertionError, match="by ends and communicator"):
        traffic.replay([[batch(NODE, True, 1)], [batch(WORLD, False, 0)]])


def test_the_replay_refuses_a_far_transfer_that_waits_for_a_near_one_behind_it():
    far, near = batch(WORLD, True, 2), batch(NODE, True, 1)
    relay = [batch(NODE, False, 0), batch(WORLD, True, 2)]
    last = [batch(WORLD, False, 1), batch(WORLD, False, 0)]
    traffic.replay([[near, far], relay, last])
    with pytest.raises(AssertionError, match="deadlock"):
        traffic.replay([[far, near], relay, last])
