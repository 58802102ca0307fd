"""Runs the runtime's own calls on meta tensors, and counts the bytes that they allocate.

`python -m profiler.footprint` answers pickled requests on its standard input, so that the planner
itself never imports torch.
"""

import pickle
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from conf.schema import Config
from conf.sections import Train
from profiler.meta import MetaAllocator, MetaNetwork, as_on, meta_device
from runtime.algorithms.batch import Batch, Mean, Output
from runtime.distributed.mesh import Mesh
from runtime.generation.chunks import PrefillSpan
from runtime.generation.cuda_graphs import CudaGraphs
from runtime.generation.model_runner import ModelRunner
from runtime.generation.sequence import Sequence
from runtime.inference import infer
from runtime.kernels.sampling_params import SamplingParams
from runtime.loss_head import LossHead
from runtime.model.stage import Stage
from runtime.model.weights import Weights
from runtime.samples import Results, Samples
from runtime.training.trainer import Trainer
from search.exact.memory import Footprint, Probe
from search.plan.batching import Unit
from search.plan.graph import Kind

# A launch may follow its job for days, and should not keep torch in memory meanwhile.
_IDLE_SECONDS = 90


def footprint(config: Config, kernels: Mapping[str, str], probe: Probe) -> Footprint:
    allocator, kind = MetaAllocator(), config.cluster.device
    # Until each send to another stage: the peak since the last, and the bytes then alive.
    sends: list[tuple[int, int]] = []

    def note() -> None:
        sends.append((allocator.live.take_peak(), allocator.live.take_peak()))

    device, layout = meta_device(config, kernels), probe.placement.layout
    splits = probe.placement.sequence_parallel and probe.call.kind is not Kind.GENERATE
    mesh = Mesh(MetaNetwork(device, probe.device, kind, note), layout, sequence_parallel=splits)
    weights = Weights(probe.spec, layout, probe.device, device)
    with as_on(kind, kernels):
        if probe.call.kind is Kind.GENERATE:
            with allocator, torch.no_grad():
                decode = _prefill(config, Stage(weights, mesh), probe)
                note()
                prefilled, cache = len(sends), sends[-1][1]
                decode()
                note()
            return Footprint(max(sends)[0], max(sends[prefilled:])[0] - cache)
        head, units = _samples(probe)
        if probe.call.kind is Kind.TRAIN:
            trainer = Trainer(weights, mesh, Train(), keep_tokens=probe.placement.keep_tokens)
            run: Callable[[], object] = partial(trainer.train, head, [[units]], 0.0)
        else:
            run = partial(infer, Stage(weights, mesh), head, [units])
        with allocator:
            run()
            note()
    return Footprint(max(sends)[0], max(0, sends[0][1] - 4 * weights.arrangement.trained_size))


def _samples(probe: Probe) -> tuple[LossHead, list[Unit]]:
    call, units = probe.call, []
    answers: dict[int, np.ndarray] = {}
    for row, (prompt, lengths) in enumerate(probe.batch):
        for start in range(0, len(lengths), probe.together):
            own = dict(
                enumerate(lengths[start:][: probe.together], row * call.samples_per_row + start)
            )
            answers |= {sample: np.zeros(length, np.int64) for sample, length in own.items()}
            tokens = {"prompt_tokens": prompt, "response_tokens": sum(own.values())}
            units.append(Unit(samples=tuple(own), row=row, **tokens))
    prompts = {row: np.zeros(each.prompt, np.int64) for row, each in enumerate(probe.batch)}

    def function(batch: Batch, output: Output) -> dict[str, object]:
        """In place of the algorithm's, which may read values. It uses all the model's outputs."""
        total = torch.cat(list(vars(output).values()))
        return {"loss": Mean(total)} | dict.fromkeys(call.writes.values(), total[: len(batch)])

    samples = Samples(call=call, prompts=prompts, columns={call.response: answers})
    return LossHead(samples=samples, results=Results(call), fn=function if call.fn else None), units


def _prefill(config: Config, stage: Stage, probe: Probe) -> Callable[[], object]:
    """Allocates the KV cache and prefills one chunk. Returns one step of decoding."""
    assert probe.decoding
    (blocks, count, context, cached), settings = probe.decoding, config.largest_sampler

    def sequence(tokens: int) -> Sequence:
        table = [0] * -(-tokens // stage.device.sizes.block_size)
        return Sequence(sample=0, row=0, prompt=np.zeros(tokens, int), seed=0, block_table=table)

    params = SamplingParams(
        max_new_tokens=settings.max_new_tokens,
        min_new_tokens=settings.min_new_tokens,
        temperature=0.0 if probe.call.greedy else settings.temperature,
        logprob_temperature=config.generation.temperature or 1.0,
        top_k=settings.top_k if settings.top_k < probe.spec.vocab else 0,
        top_p=settings.top_p,
        end_tokens=(0,),
    )
    graphs = CudaGraphs(stage.mesh)
    runner = ModelRunner(stage, params, graphs, num_blocks=blocks, max_context=context)
    first, *others = (row.prompt for row in probe.batch)
    spans = [(cached, cached + first), *((0, tokens) for tokens in others)]
    runner.prefill([PrefillSpan(sequence(stop), start, stop) for start, stop in spans])
    runner.kv_cache.copy_blocks([(0, 0)] * (count - -(-count // probe.call.samples_per_row)))
    # One sequence stands for all: the host's work on their tables is not traced.
    longest = [sequence(context)]
    runner.block_tables.update(longest, longest)
    return partial(runner.decode, longest * count, 1)


def main() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        signal.alarm(_IDLE_SECONDS)
        config, kernels, probes = pickle.load(sys.stdin.buffer)
        signal.alarm(0)
        try:
            reply: object = [footprint(config, kernels, probe) for probe in probes]
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
