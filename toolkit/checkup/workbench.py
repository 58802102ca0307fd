"""The runtime's calls on one device with random weights, and the work that they contain."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from conf.schema import Config
from conf.sections import Train
from profiler.dummy_model import DummyModel
from profiler.meter import Meter
from runtime.algorithms import sft
from runtime.bootstrap import World
from runtime.devices.device import Device
from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.generate import generate
from runtime.generation.sequence import Sequence
from runtime.inference import infer
from runtime.kernel_check.choice import choose_kernels
from runtime.kernels.sampling_params import SamplingParams
from runtime.loss_head import LossHead
from runtime.model.stage import Stage
from runtime.samples import Column, Results, Samples
from runtime.training.trainer import Trainer
from search.plan.batching import make_units, micro_batches
from search.plan.graph import Call, Kind
from search.plan.model.spec import ModelSpec
from search.plan.placement import Layout, Placement
from toolkit.checkup.setup import built_in_spec

_GROUP, _DECODED, DECODE_BATCH = 4, 32, 16
# The model; and the prompts, their tokens, and an answer's tokens.
GPU_WORK = "llama-3-8b", (16, 1024, 768)
_TRIALS, _LARGE_CARD_BYTES = 3, 39e9


class Workbench(DummyModel):
    """A whole model on one device, and groups of responses to random prompts."""

    def __init__(
        self, spec: ModelSpec, device: Device, rows: int, prompt: int, response: int
    ) -> None:
        super().__init__(spec, Mesh(Network(device), Layout()))
        self.prompt, self.response = prompt, response
        self.meter, self._graphs = Meter(self.mesh.network), CudaGraphs(self.mesh)
        draw: Any = partial(np.random.default_rng(0).integers, 0, spec.vocab)
        count = rows * _GROUP
        self._prompts: dict[int, np.ndarray] = {row: draw(prompt) for row in range(rows)}
        self._columns: dict[str, Column] = {
            "response": {n: draw(response) for n in range(count)},
            "response_mask": {n: np.ones(response, bool) for n in range(count)},
        }
        units = make_units(
            range(count), [prompt] * count, [response] * count, _GROUP, whole_rows=False
        )
        self.batches = micro_batches(units, 8192)
        # Through the blocks, and through the head, in each micro-batch.
        self.sizes = [
            (
                len({u.row for u in batch}) * prompt + len(batch) * (response - 1),
                len(batch) * response,
            )
            for batch in self.batches
        ]

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.weights, self.mesh, Train())

    def infer(self) -> None:
        infer(Stage(self.weights, self.mesh), self._head({"logprobs": "logprobs"}), self.batches)

    def train(self) -> None:
        self._trainer.train(replace(self._head({}), fn=sft.loss), [self.batches], 1e-6)

    def generate(self, tokens: int) -> None:
        answers = [
            Sequence(sample=n, row=n // _GROUP, prompt=self._prompts[n // _GROUP], seed=n)
            for n in range(DECODE_BATCH)
        ]
        stage, placement = Stage(self.weights, self.mesh), Placement(layout=Layout())
        generate(stage, answers, SamplingParams(max_new_tokens=tokens), placement, self._graphs)

    def decode_step_seconds(self, trials: int) -> float:
        """One decoding step: the difference of two lengths, timed apart to keep their graphs."""
        [short], [long] = (
            self.meter.in_turn(partial(self.generate, n * _DECODED), trials=trials) for n in (1, 2)
        )
        return (long - short) / _DECODED

    def training_flops(self) -> float:
        """One update's FLOPs. A shared prompt counts once, and attention only where causal."""
        spec, (through, scored) = self.spec, map(sum, zip(*self.sizes, strict=True))
        pairs = (through - scored) * self.prompt / 2 + scored * (self.prompt + self.response / 2)
        layers = sum(through * each.flops() + pairs * each.pair_flops() for each in spec.sublayers)
        return 3 * (layers + 2 * scored * spec.vocab * spec.hidden)

    def decoding_bytes(self) -> float:
        """The bytes that one step reads: the weights, and the KV cache with each prompt once."""
        spec, tokens = self.spec, DECODE_BATCH * (self.prompt / _GROUP + 1.5 * _DECODED)
        layers = sum(each.elements() + tokens * each.cache() for each in spec.sublayers)
        return (layers + spec.vocab * spec.hidden) * self.device.dtype.itemsize

    def _head(self, writes: dict[str, str]) -> LossHead:
        call = Call(
            name="call", kind=Kind.INFER, model="actor", writes=writes, samples_per_row=_GROUP
        )
        samples = Samples(call=call, prompts=self._prompts, columns=self._columns)
        return LossHead(samples=samples, results=Results(call), fn=None)


def trainable(spec: ModelSpec, device: Device) -> ModelSpec:
    """An 8B model, cut to as many blocks as one GPU can train."""
    if device.kind == "cpu":
        return spec
    # Training the embedding and head takes 24 GB, and a block with its activations 5.5.
    blocks = int((torch.cuda.mem_get_info()[1] - 28e9) / 5.5e9)
    return replace(spec, layers=spec.layers[: max(1, blocks)])


def rate(world: World, config: Config, phase: str) -> dict[str, Any]:
    """Each rank's FLOP/s in `training`, or bytes/s in `decoding`, with the name of its card."""
    device, on_gpu = world.device, config.cluster.device == "cuda"
    name, lengths = GPU_WORK if on_gpu else ("tiny", (4, 16, 16))
    if on_gpu and torch.cuda.mem_get_info()[1] < _LARGE_CARD_BYTES:
        name = "llama-3.2-1b"
    spec = built_in_spec(name)
    choose_kernels(device, [(spec, 1, 0)], world.all_gather)
    with device.enter_thread():
        if phase == "decoding":
            bench, work = Workbench(spec, device, *lengths), f"{name} at batch {DECODE_BATCH}"
            found = bench.decoding_bytes() / bench.decode_step_seconds(_TRIALS)
        else:
            spec = trainable(spec, device) if name == GPU_WORK[0] else spec
            bench = Workbench(spec, device, *lengths)
            work = f"{len(spec.layers)} blocks of {name}, with the head and the update"
            found = bench.training_flops() / bench.meter.in_turn(bench.train, trials=_TRIALS)[0]
    ranks = world.all_gather([found, torch.cuda.get_device_name() if on_gpu else "a CPU"])
    return {"ranks": ranks, "work": work}
