"""Measures a whole profile: the device, the links, and each kind of layer at each tp degree."""

import time
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from conf.log import log
from profiler.copies import measure_copies
from profiler.decoding import measure_decoding, measure_steps
from profiler.dummy_model import DummyModel
from profiler.grid import Grid, grid_for
from profiler.head import measure_embedding_and_head
from profiler.layers import measure_layers, measure_passes
from profiler.links import measure_adapters, measure_link
from profiler.meter import Meter
from profiler.request import ProfileRequest
from runtime.bootstrap import World
from runtime.distributed.mesh import Mesh
from search.costs.collectives import EpTraffic, LayerTraffic
from search.costs.datasheet import nearest_datasheet
from search.costs.network import Interconnect, Link, Traffic
from search.costs.profile import LayerCosts, Profile
from search.plan.model.spec import Layer, ModelSpec
from search.plan.placement import Layout


class Profiler:
    """Every rank runs the same steps, and ends with the same profile."""

    def __init__(self, request: ProfileRequest, world: World) -> None:
        self.request, self.world, self._cluster = request, world, request.config.cluster
        self._started = time.monotonic()
        # Along tp this layout has the nodes, and along dp one device of each.
        nodes = Layout(dp=self._cluster.nodes, tp=self._cluster.devices_per_node)
        self._nodes, self._pairs = (
            sorted(nodes.groups(axis), key=lambda group: group.start) for axis in ("tp", "dp")
        )
        self._connect()
        # For work within a node, and for work that spans nodes.
        self.meter = self.across_nodes = Meter(world.network)
        # Models that differ only in their head share their layers' measurements, by tp and ep.
        self._layers: dict[tuple[Layer, int, int], dict[str, Any]] = {}

    def measure(self) -> Profile:
        self._report("devices and links")
        request = self.request
        profile = measure_copies(self._datasheet(), self.world.device, self.meter)
        profile = replace(profile, source="measured", network=self._interconnect(profile.network))
        layers = {key: self._kind_costs(profile, key, kind) for key, kind in request.kinds.items()}
        self._report("done")
        return replace(profile, layers=layers)

    def link(self, groups: list[range], meter: Meter) -> Link:
        return measure_link(self.world.network, groups, meter)

    def between_phases(self) -> None:
        """Called now and then, on all ranks at once."""

    def _connect(self) -> None:
        links, devices = self._nodes + self._pairs, self._cluster.devices
        degrees = {tp for _, tp in self.request.work}
        tp_groups = [range(n, n + tp) for tp in degrees for n in range(0, devices, tp)]
        splits = chain(*map(self.request.ep_layouts, self.request.kinds.values()))
        everywhere = (replace(each, dp=devices // each.tp) for each in splits)
        ep_groups = [group for layout in everywhere for group in layout.groups("ep")]
        peers = [rank for group in links if self.world.rank in group for rank in group]
        self.world.network.connect(links + tp_groups + ep_groups, peers)

    def _datasheet(self) -> Profile:
        """The nearest datasheet sizes the grid, and fills in what is not measured."""
        device = self.world.device
        cluster = replace(self._cluster, threads=device.threads)
        card = torch.cuda.get_device_properties(device.place) if cluster.device == "cuda" else None
        config = replace(self.request.config, cluster=cluster)
        profile = nearest_datasheet(config, card.name if card else None)
        if card:
            profile = replace(profile, hardware=card.name, memory_gb=card.total_memory / 1e9)
        memory_gb = -self.meter.max_over_ranks([-profile.memory_gb])[0]
        return replace(profile, memory_gb=memory_gb, kernels=dict(device.kernels.names))

    def _interconnect(self, found: Interconnect) -> Interconnect:
        """A kind of link that this job lacks keeps the datasheet's figures."""
        if self._nodes:
            found = replace(found, within=self.link(self._nodes, self.meter))
        if self._pairs:
            across = self.link(self._pairs[:1], self.across_nodes)
            adapters = measure_adapters(self.world.network, self._pairs, self.across_nodes, across)
            found = replace(found, across=across, adapters=adapters)
        return found

    def _kind_costs(self, profile: Profile, key: str, spec: ModelSpec) -> tuple[LayerCosts, ...]:
        request = self.request
        by_tp = {tp: self._layer_costs(profile, key, spec, tp) for tp in request.tp_degrees(spec)}
        splits = request.ep_layouts(spec)
        return *by_tp.values(), *(self._with_ep(profile, spec, n, by_tp[n.tp]) for n in splits)

    def _layer_costs(self, profile: Profile, key: str, spec: ModelSpec, tp: int) -> LayerCosts:
        self._report(f"layers of {key} at tp={tp}")
        mesh, grid, meter, traffic = self._bench(profile, spec, Layout(tp=tp))
        tools = grid, meter, traffic
        body = spec.layers[0], tp, 1
        if body not in self._layers:
            self._layers[body] = {
                **measure_layers(DummyModel.layers(spec, grid.layers, mesh), *tools),
                **measure_decoding(DummyModel.layers(spec, grid.decode_layers, mesh), *tools),
            }
            self.between_phases()
        ends = measure_embedding_and_head(DummyModel.ends(spec, mesh), grid, meter, traffic.tp)
        return LayerCosts(tp=tp, **self._layers[body], **ends)

    def _with_ep(
        self, profile: Profile, spec: ModelSpec, layout: Layout, unsplit: LayerCosts
    ) -> LayerCosts:
        """ep changes only the layer's passes and its decode step."""
        if (body := (spec.layers[0], layout.tp, layout.ep)) not in self._layers:
            self._report(f"its experts at tp={layout.tp} ep={layout.ep}")
            mesh, grid, meter, traffic = self._bench(profile, spec, layout)
            tools, model = (grid, meter, traffic), partial(DummyModel.layers, spec, mesh=mesh)
            attentions = unsplit.attention, unsplit.attention_backward
            self._layers[body] = {
                **measure_passes(model(grid.layers), *tools, *attentions),
                **measure_steps(model(grid.decode_layers), *tools, unsplit.cached_token_seconds),
            }
        return replace(unsplit, ep=layout.ep, **self._layers[body])

    def _bench(
        self, profile: Profile, spec: ModelSpec, layout: Layout
    ) -> tuple[Mesh, Grid, Meter, LayerTraffic]:
        """What a layer is measured with, when the layout is repeated over all ranks."""
        size, per_node = layout.size, self._cluster.devices_per_node
        own = replace(layout, first_device=self.world.rank // size * size)
        tp = self.request.traffic(profile, spec, layout.tp)
        ep = EpTraffic(Traffic(profile.network, layout, per_node), spec, profile, even=True)
        meter = self.across_nodes if size > per_node else self.meter
        mesh = Mesh(self.world.network, own)
        return mesh, grid_for(profile, spec, tp), meter, LayerTraffic(tp, ep)

    def _report(self, news: str) -> None:
        if self.world.rank == 0:
            log.info(f"profiling, {time.monotonic() - self._started:3.0f} s: {news}")
        self.between_phases()
