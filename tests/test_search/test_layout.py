"""The arithmetic on parallel axes."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search.plan.placement import AXES, Layout

degrees = st.integers(1, 4)
layouts = st.builds(Layout, first_device=st.integers(0, 5), dp=degrees, tp=degrees, pp=degrees)


@given(layouts, st.sampled_from([("tp",), ("dp",), ("pp",), ("dp", "tp"), ("dp", "pp"), AXES]))
def test_a_group_is_the_devices_that_differ_only_along_its_axes(layout, axes):
    def other_ranks(device):
        return [getattr(layout.coordinate(device), f"{a}_rank") for a in AXES if a not in axes]

    for device in layout.devices:
        assert layout.device(**layout.coordinate(device)._asdict()) == device
        alike = [each for each in layout.devices if other_ranks(each) == other_ranks(device)]
        assert list(layout.group(device, *axes)) == alike


@given(layouts)
def test_each_replica_holds_every_shard_once(layout):
    for dp_rank in range(layout.dp):
        devices = layout.replica(dp_rank)
        assert {layout.coordinate(device).dp_rank for device in devices} == {dp_rank}
        assert len(set(map(layout.shard_id, devices))) == len(devices) == layout.tp * layout.pp


@given(layouts, degrees)
def test_an_ep_group_holds_each_expert_once_and_an_edp_group_holds_the_same_ones(layout, ep):
    layout = replace(layout, dp=layout.dp * ep, ep=ep)
    for device in layout.devices:
        own, replicas = layout.shard_id(device), layout.group(device, "dp")
        sharing = [layout.shard_id(each) for each in layout.group(device, "ep")]
        assert sharing == [own._replace(ep_rank=rank) for rank in range(ep)]
        assert device in layout.group(device, "ep")
        alike = [each for each in replicas if layout.shard_id(each) == own]
        assert list(layout.group(device, "edp")) == alike


def test_axes_that_do_not_adjoin_make_no_group():
    with pytest.raises(ValueError, match="do not adjoin"):
        Layout(dp=2, tp=2, pp=2).group(0, "tp", "pp")
