"""The weights on one rank, and how they move.

A model's *home* is the layout that owns its weights and its optimizer. A call in another layout
reads a *copy*, which `reallocate` fills from the home before the call and `free_copy` releases
after it. Where a rank has the same shard in both layouts, the home's memory serves as the copy.
With LoRA a copy is only the adapters, over a base that stays in its layout.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

from conf.errors import InputError
from conf.sections import Train
from runtime.checkpoint.contents import CheckpointReader, tensor_name
from runtime.devices.staging import Staging
from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from runtime.folder import Inputs
from runtime.model.adapter_start import AdapterStart
from runtime.model.loading import Source, fill, read_interval
from runtime.model.peft_files import AdapterFile
from runtime.model.pretrained import Pretrained
from runtime.model.random_weights import RandomWeights
from runtime.model.weights import Buffer, Weights
from runtime.reallocation import Reallocation
from runtime.training.optimizer import WEIGHT, Interval
from runtime.training.trainer import Trainer
from runtime.worker.base_store import BaseStore
from search.plan.graph import Graph, Kind
from search.plan.groups import call_groups, large_collectives, loading_groups
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout
from search.plan.plan import Plan
from search.plan.routes import routes
from search.plan.schedule import Verb, bases, compile_schedule, homes
from search.plan.shards import shares_memory


class ModelRegistry:
    """This rank's shards of all models: homes, copies and optimizers."""

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        specs: dict[str, ModelSpec],
        inputs: Inputs,
        network: Network,
        *,
        train: Train,
        seed: int,
        bucket_mb: float,
    ) -> None:
        self._graph, self._plan, self.specs, self._inputs = graph, plan, specs, inputs
        self._network, self._rank = network, network.rank
        self._train, self._seed, self._bucket_mb = train, seed, bucket_mb
        self.home_layouts = homes(graph, plan)
        self._homes: dict[str, Weights] = {}
        self._copies: dict[tuple[str, Layout], Weights] = {}
        # Double buffering: the next version, which arrives while a call still reads the copy.
        self._next_copies: dict[tuple[str, Layout], Weights] = {}
        self._copies_lock = Lock()
        self._reallocations: dict[tuple[str, Layout], Reallocation] = {}
        self._offloaded = {m for m in graph.models if plan.calls[graph.home_call(m)].offload}
        self._generating = {
            (call.model or "", plan.calls[name].layout)
            for name, call in graph.calls.items()
            if call.kind is Kind.GENERATE
        }
        self.bases = BaseStore(
            bases(graph, plan), specs, self.home_layouts, network, self._generating
        )
        self.trainers: dict[str, Trainer] = {}
        # What an untrained model saves: its weights, or their fp32 masters if it follows another.
        self._masters: dict[str, Buffer] = {}
        # Those that a checkpoint holds: all that change, or once did, such as an EMA reference.
        self.saved_models = tuple(self._graph.updated)

    def connect(self) -> None:
        """Make every group and peer connection that the plan will use."""
        peers = self.bases.prepare(self._reallocation)
        for placement in self._plan.calls.values():
            if self._rank in placement.layout.devices:
                peers.update(placement.layout.group(self._rank, "pp"))
        for action in compile_schedule(self._graph, self._plan):
            if action.verb is Verb.REALLOCATE and self._rank in action.devices:
                assert action.model and action.layout
                spec, home = self.specs[action.model], self.home_layouts[action.model]
                found = self._reallocation(spec, home, action.layout)
                self._reallocations[action.model, action.layout] = found
                peers |= found.peers
        groups = call_groups(self._graph, self._plan)
        self._network.connect(groups, peers, large_collectives(self._graph, self._plan))

    def load(self, saved: CheckpointReader | None) -> None:
        """Fills the homes from a checkpoint, or from the models' own files where it lacks them."""
        self.saved_models = tuple(
            m for m in self.home_layouts if m in self._graph.updated or (saved and saved.holds(m))
        )
        groups = loading_groups(self._graph, self._plan)
        with self._network.temporary_groups(groups, large_collectives(self._graph, self._plan)):
            # What waits on the host goes first, while there is room.
            for model in sorted(self.home_layouts, key=lambda model: model not in self._offloaded):
                if self._rank in self.home_layouts[model].devices:
                    self._load_model(model, saved if saved and saved.holds(model) else None)
                leaves = model in self._homes and model in self._offloaded
                # A base may need the room of the optimizer's state. It is filled from the weights.
                if leaves and model in self.trainers:
                    self.offload(model)
                self.bases.fill(model, self._homes.get(model))
                if leaves and model not in self.trainers:
                    self.offload(model)

    def weights(self, model: str, layout: Layout, *, base_only: bool = False) -> Weights:
        if shares_memory(self.home_layouts[model], layout, self._rank):
            return self._homes[model]
        if base_only and (base := self.bases.get(model, layout)):
            return base
        with self._copies_lock:
            self._advance_copy(model, layout)
            return self._copies[model, layout]

    def reallocate(self, model: str, layout: Layout) -> int:
        """Fills a copy in `layout`, along with all its peers. Returns the bytes received."""
        at_home, copy = shares_memory(self.home_layouts[model], layout, self._rank), None
        if self._rank in layout.devices and not at_home:
            with self._copies_lock:
                self._advance_copy(model, layout)
                if (model, layout) in self._copies:
                    copy = self._new_weights(model, layout, fixed=False)
                    self._next_copies[model, layout] = copy
                else:
                    copy = self._copies[model, layout] = self._new_weights(model, layout)
        return self._reallocations[model, layout].run(self._network, self._homes.get(model), copy)

    def free_copy(self, model: str, layout: Layout) -> None:
        with self._copies_lock:
            if copy := self._copies.pop((model, layout), None):
                copy.buffer.release()

    def update_ema(self, model: str, source: Weights, rate: float) -> None:
        """Moves the model `rate` of the way to `source`, which holds the same shard."""
        weights, masters = self._homes[model], self._masters[model].tensor
        for name in weights.arrangement.slices:
            target = source.arrangement.view(source.flat, name)
            weights.arrangement.view(masters, name).lerp_(target.float(), rate)
        if masters is not weights.flat:
            weights.flat.copy_(masters)

    def offload(self, model: str) -> None:
        for buffer in self._movable(model):
            buffer.offload(changed=model in self._graph.updated)

    def reload(self, model: str) -> None:
        for buffer in self._movable(model):
            buffer.reload()

    def to_save(self) -> dict[str, Tensor]:
        """Views of this rank's share of a checkpoint."""
        tensors: dict[str, Tensor] = {}
        for model in (model for model in self.saved_models if model in self._homes):
            primary = self._homes[model].primary()
            own = [each for each in self.intervals(model) if each.piece.name in primary]
            if name := _first_not_finite({i.piece.name: i.values for i in own if i.kind == WEIGHT}):
                raise InputError(
                    f"Training has left NaN or infinity in the {model}'s {name}, so nothing more "
                    "is saved. Lower train.lr, and launch again."
                )
            tensors |= {tensor_name(model, each): each.values for each in own}
        return tensors

    def is_saved_in_place(self, view: Tensor) -> bool:
        """Whether it is a view of a host optimizer's state, with no room for a copy."""
        states = (trainer.optimizer.state for trainer in self.trainers.values())
        hosted = {s.content.untyped_storage().data_ptr() for s in states if isinstance(s, Staging)}
        return self._plan.predicted.saves_in_place and view.untyped_storage().data_ptr() in hosted

    def intervals(self, model: str) -> Iterator[Interval]:
        """This dp rank's part of a home's weights, and of its optimizer's state."""
        if model in self.trainers:
            return self.trainers[model].optimizer.intervals()
        dp_rank = self.home_layouts[model].coordinate(self._rank).dp_rank
        return (
            Interval(WEIGHT, piece, start, self._masters[model].content[whole])
            for piece, start, whole, _ in self._homes[model].arrangement.overlaps(dp_rank)
        )

    def _advance_copy(self, model: str, layout: Layout) -> None:
        """Once the copy is freed, the next takes its place, at the address that graphs know."""
        if (model, layout) in self._copies or (model, layout) not in self._next_copies:
            return
        copy = arrived = self._next_copies.pop((model, layout))
        if self._network.device.captures:
            copy = self._new_weights(model, layout)
            copy.flat.copy_(arrived.flat)
            self._network.device.synchronize()  # The other lane's stream may read it next.
            arrived.buffer.release()
        self._copies[model, layout] = copy

    def _reallocation(self, spec: ModelSpec, home: Layout, copy: Layout) -> Reallocation:
        network = self._network
        bucket = max(1, int(self._bucket_mb * 1e6 / network.device.dtype.itemsize))
        return Reallocation(routes(spec, home, copy, network.devices_per_node, bucket), self._rank)

    def _new_weights(self, model: str, layout: Layout, *, fixed: bool = True) -> Weights:
        """Empty weights. If they generate and are freed between calls, they get an arena (a fixed
        address), so that captured CUDA graphs stay valid."""
        home = self.home_layouts[model]
        generates = any(own == model and layout in (at, home) for own, at in self._generating)
        offloads = model not in self._graph.trained and model in self._offloaded
        arena = (model, layout) if fixed and generates and (layout != home or offloads) else None
        base = self.bases.get(model, layout)
        return Weights(self.specs[model], layout, self._rank, self._network.device, arena, base)

    def _movable(self, model: str) -> set[Buffer]:
        """What an offload moves: a trained model's optimizer state, or another model's weights."""
        if model in self.trainers:
            state = self.trainers[model].optimizer.state
            return {state} if isinstance(state, Buffer) else set()
        return {self._homes[model].buffer, self._masters[model]}

    def _load_model(self, model: str, saved: CheckpointReader | None) -> None:
        layout = self.home_layouts[model]
        placement = self._plan.calls[self._graph.home_call(model)]
        mesh = Mesh(self._network, layout, sequence_parallel=placement.sequence_parallel)
        # Only a model under LoRA needs its own files beside a checkpoint.
        base = self._origin(model) if self.specs[model].has_lora else None
        source = saved.source(model) if saved else self._first_values(model, base)
        weights = self._homes[model] = self._new_weights(model, layout)
        exact, masters = None, {}
        if model in self._graph.trained:
            trainer = Trainer(
                weights,
                mesh,
                self._train,
                keep_tokens=placement.keep_tokens,
                host_optimizer=placement.host_optimizer,
            )
            self.trainers[model], optimizer = trainer, trainer.optimizer
            optimizer.updates = saved.manifest.updates[model] if saved else 0
            for kind, piece, start, values in optimizer.intervals():
                if kind == WEIGHT and optimizer.has_masters:
                    masters[piece.name] = start, values
                elif kind != WEIGHT and saved:
                    read_interval(saved.source(model, kind), piece, start, [values])
        elif model in self._graph.updated and mesh.device.dtype != torch.float32:
            # An EMA's small steps would vanish in bf16.
            self._masters[model] = Buffer(mesh.device, len(weights.flat), dtype=torch.float32)
            exact = self._masters[model].tensor
        else:
            self._masters[model] = weights.buffer
        fill(
            weights.flat,
            weights.arrangement,
            source,
            mesh.dp,
            edp=mesh.edp,
            base=base,
            exact=exact,
            masters=masters,
        )
        slices = weights.arrangement.slices
        held = {name: weights.interval(name, s.start, s.stop) for name, s in slices.items()}
        if name := _first_not_finite(held):
            where = f"models.{model}.path={self._inputs.models[model]}"
            if slices[name].param.trainable:
                where = str(saved.folder) if saved else self._inputs.adapters.get(model, where)
            dtype = str(weights.flat.dtype).removeprefix("torch.")
            raise InputError(
                f"{where}: {name} holds NaN or infinity in {dtype}. Use weights that are finite."
            )

    def _first_values(
        self, model: str, base: RandomWeights | Pretrained | None
    ) -> Source | Pretrained:
        """The parameters that a checkpoint would hold, as a run begins with them."""
        if not base:
            return self._origin(model)
        folder = self._inputs.adapters.get(model)
        return AdapterStart(base, AdapterFile(Path(folder)) if folder else None, self._seed)

    def _origin(self, model: str) -> RandomWeights | Pretrained:
        if model in self._inputs.random_weights:
            return RandomWeights(self._seed, zero_head=model in self._graph.trained)
        return Pretrained(Path(self._inputs.models[model]))


def _first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    """The first tensor with a NaN or infinity. Its min or max shows that, and takes no memory."""
    for name, tensor in sorted(tensors.items()):
        if tensor.numel() and not all(math.isfinite(end.item()) for end in tensor.aminmax()):
            return name
    return None
