"""Times the runtime's calls on one device, in turn with the bare matmuls that they contain."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F

import conf
from benchmarks.speed.bench import report
from conf.compose import compose
from runtime.algorithms import sft
from runtime.device import Device, open_device
from runtime.generation.engine import generate
from runtime.generation.graphs import Graphs
from runtime.generation.pages import Answer
from runtime.generation.sampler import Sampling
from runtime.inference import Readout, infer
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from runtime.network import Mesh, Network
from runtime.samples import Results, Samples
from runtime.training.trainer import Trainer
from search.plan.batching import make_units, micro_batches
from search.plan.graph import Call, Kind
from search.plan.placement import Layout, Placement
from search.plan.shape import Shape, read_shape

_GROUP, _DECODED, _DECODE_BATCH = 4, 32, 16


class Workbench:
    """One model on one device, and groups of answers to random prompts."""

    def __init__(self, shape: Shape, device: Device, rows: int, prompt: int, response: int) -> None:
        self.shape, self.device, self.prompt, self.response = shape, device, prompt, response
        self.mesh = Mesh(Network(device), Layout())
        self.weights = Weights(shape, Layout(), 0, device)
        self.weights.flat.uniform_(-0.03, 0.03)
        self._graphs = Graphs(self.mesh)
        self._draw = partial(np.random.default_rng(0).integers, 0, shape.vocab)
        count = rows * _GROUP
        self._prompts = {row: self._draw(prompt) for row in range(rows)}
        self._columns = {
            "response": {n: self._draw(response) for n in range(count)},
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

    def infer(self) -> None:
        readout = self._readout(writes={"logprobs": "logprobs"})
        infer(Stage(self.weights, self.mesh), readout, self.batches)

    def train(self, trainer: Trainer) -> None:
        trainer.train(replace(self._readout(writes={}), fn=sft.loss), [self.batches], 1e-6)

    def generate(self, tokens: int) -> None:
        answers = [
            Answer(sample=n, row=n // _GROUP, prompt=self._prompts[n // _GROUP], key=n)
            for n in range(_DECODE_BATCH)
        ]
        stage, placement = Stage(self.weights, self.mesh), Placement(layout=Layout())
        generate(stage, answers, Sampling(max_new_tokens=tokens), placement, self._graphs)

    def matmuls(
        self, sizes: list[tuple[int, int]], *, backward: bool = False
    ) -> Callable[[], None]:
        stage = Stage(self.weights, self.mesh)
        work = [
            (tokens, weight)
            for through, scored in sizes
            for tokens, weight in [
                *((through, linear.weight) for block in stage.blocks for linear in block.linears),
                (scored, stage.head.weight),
            ]
        ]
        shapes = {(tokens, weight.shape[1]) for tokens, weight in work}
        inputs = {size: self.device.empty(*size).uniform_() for size in shapes}

        def run() -> None:
            for tokens, weight in work:
                x = inputs[tokens, weight.shape[1]]
                y = F.linear(x, weight)
                if backward:
                    torch.mm(y, weight)
                    torch.mm(y.t(), x)

        return run

    def _readout(self, writes: dict[str, str]) -> Readout:
        call = Call(
            name="call", kind=Kind.INFER, model="actor", writes=writes, samples_per_row=_GROUP
        )
        samples = Samples(call=call, prompts=self._prompts, columns=self._columns)
        return Readout(samples=samples, results=Results(call), fn=None)


def in_turn(device: Device, repeats: int, *programs: Callable[[], None]) -> list[float]:
    """Each one's median. Taking turns spreads the machine's moods over all."""

    def seconds(program: Callable[[], None]) -> float:
        start = time.perf_counter()
        program()
        device.synchronize()
        return time.perf_counter() - start

    rounds = [[seconds(program) for program in programs] for _ in range(repeats + 1)]
    return [median(times[1:]) for times in zip(*rounds, strict=True)]


def main(kind: str, repeats: int) -> None:
    config = compose([f"cluster.device={kind}"])
    device = open_device(config, threads=1, local_rank=0)
    name, lengths = (
        ("smollm2-135m", (4, 48, 32)) if kind == "cpu" else ("llama-3-8b", (16, 1024, 768))
    )
    shape = trained = read_shape(Path(conf.__file__).parent / "shapes" / name)
    card = ""
    if kind == "cuda":
        card, room = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]
        # Training the embedding and head takes 24 GB, and a block with its activations 5.5.
        trained = replace(shape, layers=max(1, min(shape.layers, int((room - 28e9) / 5.5e9))))
    with device.enter_thread():
        bench = Workbench(shape, device, *lengths)
        inference = in_turn(device, repeats, bench.infer, bench.matmuls(bench.sizes))
        # Two lengths take the prefill out. Each call is timed by itself, to keep its graphs.
        short, long = (
            in_turn(device, repeats, partial(bench.generate, n * _DECODED))[0] for n in (1, 2)
        )
        [bare] = in_turn(device, 5 * repeats, bench.matmuls([(_DECODE_BATCH, _DECODE_BATCH)]))
        decoding = [(long - short) / _DECODED, bare]
        read = _decoding_bytes(bench)
        del bench
        bench = Workbench(trained, device, *lengths)
        trainer = Trainer(bench.weights, bench.mesh, config.train, recompute=False)
        matmuls = bench.matmuls(bench.sizes, backward=True)
        training = in_turn(device, repeats, partial(bench.train, trainer), matmuls)
    seconds = {
        "an inference call": inference,
        f"a training call with its update, {trained.layers} blocks": training,
        f"a decode step at batch {_DECODE_BATCH}": decoding,
    }
    rates = {
        "training_flops_per_second": _training_flops(bench) / training[0],
        "decoding_bytes_per_second": read / decoding[0],
    }
    report({"model": name, "card": card, "seconds": seconds, **rates})


def _block_weights(shape: Shape) -> int:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.layers * shape.hidden * (attention + 3 * shape.mlp)


def _training_flops(bench: Workbench) -> float:
    """Those that are done: a shared prompt counts once, and attention only where it is causal."""
    shape, (through, scored) = bench.shape, map(sum, zip(*bench.sizes, strict=True))
    pairs = (through - scored) * bench.prompt / 2 + scored * (bench.prompt + bench.response / 2)
    attention = 2 * shape.layers * shape.heads * shape.head_dim * pairs
    return 6 * (through * _block_weights(shape) + scored * shape.vocab * shape.hidden + attention)


def _decoding_bytes(bench: Workbench) -> float:
    """The weights, and the cache with each shared prompt once."""
    shape = bench.shape
    tokens = _DECODE_BATCH * (bench.prompt / _GROUP + 1.5 * _DECODED)
    cache = 2 * shape.layers * shape.kv_heads * shape.head_dim * tokens
    return (
        _block_weights(shape) + shape.vocab * shape.hidden + cache
    ) * bench.device.dtype.itemsize


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
