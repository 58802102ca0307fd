"""Runs a model's forward pass and generation outside any algorithm."""

from pathlib import Path

import numpy as np

from conf.compose import compose
from search.plan.batching import make_units, micro_batches
from search.plan.graph import Call, Kind
from search.plan.kernels import expected
from search.plan.model.reading import read_spec
from search.plan.placement import Layout, Placement


def local_mesh(*keys):
    from runtime.devices.device import open_device
    from runtime.devices.settings import DeviceSettings
    from runtime.distributed.mesh import Mesh
    from runtime.distributed.network import Network

    config = compose(keys)
    device = open_device(DeviceSettings.of(config))
    device.use_kernels(expected(config))
    return Mesh(Network(device), Layout())


def load_weights(folder, mesh, scores=False):
    from runtime.model.loading import fill
    from runtime.model.pretrained import Pretrained
    from runtime.model.weights import Weights

    spec = read_spec(Path(folder), scores=scores)
    weights = Weights(spec, mesh.layout, mesh.network.rank, mesh.device)
    fill(weights.flat, weights.arrangement, Pretrained(Path(folder)))
    return weights


def readout_of(rows, outputs=(), fn=None, whole_rows=False, options=None, **columns):
    """`rows` has a prompt and its answers each. Returns the readout and its units."""
    from runtime.loss_head import LossHead
    from runtime.samples import Results, Samples

    each = len(rows[0][1]) if rows else 1
    answers = [np.array(answer) for _, group in rows for answer in group]
    writes = {name: name for name in outputs}
    call = Call(name="probe", kind=Kind.INFER, model="actor", writes=writes, samples_per_row=each)
    samples = Samples(
        call=call,
        prompts={row: np.array(prompt) for row, (prompt, _) in enumerate(rows)},
        columns={k: dict(enumerate(v)) for k, v in {"response": answers, **columns}.items()},
        options=options or {},
    )
    prompts = [len(prompt) for prompt, _ in rows for _ in range(each)]
    lengths = [len(answer) for answer in answers]
    units = make_units(range(len(answers)), prompts, lengths, each, whole_rows=whole_rows)
    return LossHead(samples=samples, results=Results(call), fn=fn), units


def forward(weights, mesh, rows, outputs, most_tokens=4096):
    """Each output by sample, on the last stage."""
    from runtime.inference import infer
    from runtime.model.stage import Stage

    readout, units = readout_of(rows, outputs)
    infer(Stage(weights, mesh), readout, micro_batches(units, most_tokens))
    return {key: [v for _, v in sorted(c.items())] for key, c in readout.results.columns().items()}


def sample(weights, mesh, prompts, each=1, cache_tokens=None, graphs=None, **sampling):
    from runtime.generation.cuda_graphs import CudaGraphs
    from runtime.generation.generate import generate
    from runtime.generation.sequence import Sequence, sequence_seed
    from runtime.kernels.sampling_params import SamplingParams
    from runtime.model.stage import Stage

    answers = [
        Sequence(
            sample=n,
            row=n // each,
            prompt=np.array(prompts[n // each]),
            seed=sequence_seed(0, 1, "", n),
        )
        for n in range(len(prompts) * each)
    ]
    placement = Placement(layout=mesh.layout, cache_tokens=cache_tokens)
    generate(
        Stage(weights, mesh),
        answers,
        SamplingParams(**sampling),
        placement,
        graphs or CudaGraphs(mesh),
    )
    return answers


def gradients(weights, mesh, readout, batches):
    """The mean loss and its gradient, on one rank."""
    from runtime.model.stage import Stage
    from runtime.training.gradients import Gradients
    from runtime.training.micro_batch import MicroBatch
    from runtime.training.pipeline import one_forward_one_backward

    buffer = Gradients(weights, mesh)
    buffer.reset()
    stage = Stage(weights, mesh, buffer.flat)
    passes = [MicroBatch(stage, readout, units, recompute=False) for units in batches]
    one_forward_one_backward(stage, passes, buffer.start_reduce)
    total, count = sum(each.loss for each in passes).tolist()
    trained = (name for name, each in weights.arrangement.slices.items() if each.param.trainable)
    views = {name: weights.arrangement.view(buffer.flat, name) for name in trained}
    return total / count, {name: view.cpu() / count for name, view in views.items()}


def probe(mpi, folder, layout, rows, scores=False, new_tokens=0):
    """On the pool of ranks: the model's outputs for `rows`, and greedy answers to their prompts."""
    from runtime import bootstrap
    from runtime.distributed.mesh import Mesh

    world = bootstrap.start(compose([f"cluster.devices_per_node={mpi.size}"]), mpi)
    world.network.connect(layout.collective_groups(trains=False))
    mesh = Mesh(world.network, layout)
    weights = load_weights(folder, mesh, scores)
    found = forward(weights, mesh, rows, ("values", "score") if scores else ("logprobs", "entropy"))
    if new_tokens:
        prompts = [prompt for prompt, _ in rows]
        found["greedy"] = sample(weights, mesh, prompts, max_new_tokens=new_tokens, temperature=0)
    world.barrier()
    world.close()
    return found
