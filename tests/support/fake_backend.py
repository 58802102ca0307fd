"""One rank of a larger job, on torch's fake backend, whose collectives do nothing."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from tests.support import stages


@contextmanager
def fake_world(size, rank=0):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("cpu:fake,meta:fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def meta_mesh(layout):
    """The mesh of a generate call's first rank, whose tensors hold no values."""
    device = stages.local_mesh().device
    with fake_world(layout.size):
        device.place, device.backend = torch.device("meta"), "fake"
        network = Network(device, 0, layout.size)
        network.connect(layout.collective_groups(trains=False))
        yield Mesh(network, layout)
