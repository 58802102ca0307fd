"""Carries out the master's tasks, each on its lane's thread."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.sections import Generation
from conf.site import cache_folder
from runtime.algorithms.loading import Functions, load_functions
from runtime.checkpoint.export import Export
from runtime.context import RunContext
from runtime.devices.device import use_threads
from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from runtime.errors import is_out_of_memory
from runtime.kernels.sampling_params import SamplingParams
from runtime.model.stage import Stage
from runtime.rewards.padding import pad_token
from runtime.rewards.retokenize import Retokenizer
from runtime.training.skipped import zero_advantages
from runtime.transport.mpi import MASTER, Message, Transport
from runtime.transport.requests import Reply, Request
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.checkpoint_io import CheckpointIO
from runtime.worker.generate_calls import GenerateCalls
from runtime.worker.host_calls import HostCalls, ResultsByBatch
from runtime.worker.model_calls import ModelCalls
from runtime.worker.model_registry import ModelRegistry
from runtime.worker.rollout_store import RolloutStore
from runtime.worker.sample_store import Columns, SampleStore
from runtime.worker.score_calls import ScoreCalls, answer_sender
from runtime.worker.tool_calls import ToolCalls
from search.plan.graph import Call, HeadKind, Kind
from search.plan.reward_calls import reward_weights
from search.plan.schedule import Action, Lane, Verb
from search.plan.scorers import Scorers
from search.plan.workload import lognormal_lengths


class Worker:
    """A rank's working side. Its parts get only the values that they need of the run."""

    def __init__(
        self, run: RunContext, network: Network, store: SampleStore, transport: Transport
    ) -> None:
        self._run, self._store, self._device, self._rank = run, store, network.device, network.rank
        names = [call.fn for call in run.graph.calls.values() if call.fn]
        functions = load_functions(run.config.algorithm["module"], names)
        results: ResultsByBatch = {}
        self._host_calls = (
            _host_calls(run, functions, results) if self._rank == run.host_rank else None
        )
        scores = run.graph.has(Kind.REWARD_FUNCTIONS) and self._rank in Scorers.of(run.config).ranks
        self._score_calls = ScoreCalls(run, transport, results) if scores else None
        self._models = ModelRegistry(
            run.graph,
            run.plan,
            run.specs,
            run.inputs,
            network,
            train=run.config.train,
            seed=run.config.seed if run.inputs.weights_seed is None else run.inputs.weights_seed,
            bucket_mb=run.config.runtime.bucket_mb,
        )
        self._network, rollouts = network, RolloutStore(run.graph, store)
        self._model_calls = _model_calls(run, network, self._models, functions)
        self._generate_calls = _generate_calls(run, rollouts)
        self._generate_calls.on_finished = answer_sender(run, transport)
        if run.inputs.tools:
            on_beat = partial(transport.send, [MASTER], "tools")
            self._generate_calls.tools = ToolCalls(run, self._rank, self._device.sizes, on_beat)
        keep, stored = run.config.checkpoint.keep, asdict(run.config)
        self._checkpoints = CheckpointIO(
            run.folder,
            network,
            self._models,
            rollouts,
            _exports(run),
            keep=keep,
            stored_config=stored,
        )

    def enter_lane(self, lane: str) -> AbstractContextManager[Any]:
        if lane in (Lane.FUNCTIONS, Lane.REWARDS):
            use_threads(1)
            return nullcontext()
        return self._device.enter_thread(beside_compute=lane != Lane.COMPUTE)

    def perform(self, job: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Runs a task. `job` is `action`, or the name of a method of `CheckpointIO`."""
        try:
            if job == "action":
                return vars(self._act(Request(**arguments)))
            reply: dict[str, Any] = getattr(self._checkpoints, job)(**arguments)
            self._device.synchronize()
            return reply
        except InputError as error:
            if job != "action":
                raise
            raise InputError(f"{arguments['action']}: {error}") from error
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise InputError(self._out_of_memory(arguments.get("action", job))) from error
            raise

    def receive(self, message: Message) -> None:
        """Takes another rank's answers or scores, on the main thread."""
        assert self._score_calls
        self._score_calls.receive(message)

    def close(self) -> None:
        if self._score_calls:
            self._score_calls.close()
        if self._generate_calls.tools:
            self._generate_calls.tools.close()

    def _act(self, request: Request) -> Reply:
        self._store.forget(request.finished_step, request.step)
        schedule = self._run.eval_schedule if request.evaluating else self._run.schedule
        action = next(action for action in schedule if action.name == request.action)
        reply = self._call(action, request) if action.verb is Verb.CALL else self._move(action)
        if action.devices:
            self._device.synchronize()
            reply.peak_bytes = self._device.take_peak_bytes()
        return reply

    def _call(self, action: Action, request: Request) -> Reply:
        call = self._run.graph_of(request.step).calls[action.call]
        if call.kind is Kind.REWARD_FUNCTIONS:
            assert self._score_calls
            columns, reply = self._score_calls.perform(self._loader(request, call))
        elif not (action.model and action.layout):
            assert self._host_calls
            columns, reply = self._host_calls.perform(self._loader(request, call))
        elif call.kind is Kind.GENERATE:
            weights = self._models.weights(action.model, action.layout, base_only=call.base_only)
            stage = Stage(weights, Mesh(self._network, action.layout), adapters=not call.base_only)
            shares = [self._loader(replace(request, **share), call) for share in request.shares]
            columns, reply = {}, self._generate_calls.perform(stage, call, request, shares)
        else:
            columns, reply = self._model_calls.perform(action, self._loader(request, call))
        if action.model and action.layout and action.frees_copy:
            self._models.free_copy(action.model, action.layout)
        self._store.put(request.step, columns)
        for key, column in columns.items():
            if call.writes[key] == "tokens":
                reply.lengths = [len(tokens) for tokens in column.values()]
        if call.on_host and not request.evaluating:
            reply.skipped = self._skipped(request.step, columns)
        return reply

    def _skipped(self, step: int, written: Columns) -> dict[str, list[int]]:
        held, rows = self._store.own(step), self._run.config.rows_per_step
        return {
            name: zero_advantages(self._run.graph, call, rows, held)
            for name, call in self._run.graph.calls.items()
            if written.keys() & call.skips_by and all(key in held for key in call.skips_by)
        }

    def _loader(self, request: Request, call: Call) -> BatchLoader:
        run = self._run
        data = run.eval_rows if request.evaluating else run.rows
        return BatchLoader(
            request, call, run.graph_of(request.step), data, self._store, run.options
        )

    def _move(self, action: Action) -> Reply:
        """An action that only moves weights."""
        assert action.model and action.layout
        if action.verb is Verb.REALLOCATE:
            received = self._models.reallocate(action.model, action.layout)
            return Reply(totals={"realloc_bytes": received})
        models, outward = self._models, action.verb is Verb.OFFLOAD
        if action.moves_base:
            (models.bases.offload if outward else models.bases.reload)(action.model, action.layout)
        else:
            (models.offload if outward else models.reload)(action.model)
        return Reply()

    def _out_of_memory(self, name: str) -> str:
        expected = self._run.plan.predicted.memory_gb.get(name)
        predicted = f"was predicted to peak at {expected:.3g} GB, and " if expected else ""
        return (
            f"{name} ran out of memory on device {self._rank}. It {predicted}had reached "
            f"{self._device.take_peak_bytes() / 1e9:.3g} GB. To widen the margin, launch again "
            "with a lower cluster.device_memory_gb; in a plan file, lower the call's "
            "micro_batch_tokens, recompute_above or cache_tokens, or set recompute."
        )


def _temperature(run: RunContext) -> float:
    """All log-probs are scaled as the sampler's are, so that they compare."""
    return (run.graph.has(Kind.GENERATE) and run.config.generation.temperature) or 1.0


def _generate_calls(run: RunContext, rollouts: RolloutStore) -> GenerateCalls:
    config, workload = run.config, run.config.workload
    forced = workload.force_lengths and workload.response_tokens

    def sampling(generation: Generation) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=generation.max_new_tokens,
            min_new_tokens=generation.min_new_tokens,
            temperature=generation.temperature,
            logprob_temperature=_temperature(run),
            top_k=generation.top_k,
            top_p=generation.top_p,
            end_tokens=() if forced else tuple(run.inputs.end_tokens),
        )

    return GenerateCalls(
        rollouts=rollouts,
        placements=run.plan.calls,
        seed=config.seed,
        sampling=sampling(config.generation),
        eval_sampling=sampling(config.eval_generation),
        eval_noise=lambda *answer: run.held_out.noise(*answer, batch_size=config.train.batch_size),
        forced_lengths=lognormal_lengths(forced, workload.response_spread) if forced else (),
        stop=() if forced else config.generation.stop,
    )


def _model_calls(
    run: RunContext, network: Network, models: ModelRegistry, functions: Functions
) -> ModelCalls:
    config, graph, inputs = run.config, run.graph, run.inputs
    return ModelCalls(
        models=models,
        network=network,
        placements=run.plan.calls,
        functions=functions,
        temperature=_temperature(run),
        train=config.train,
        lrs={model: config.models[model].lr for model in graph.trained},
        pad_tokens={
            name: pad_token(
                Path(inputs.models[name]),
                inputs.end_tokens,
                trained=name in graph.trained,
                adapter=inputs.adapters.get(name),
            )
            for name, head in graph.heads.items()
            if head is HeadKind.REWARD
        },
    )


def _host_calls(run: RunContext, functions: Functions, results: ResultsByBatch) -> HostCalls:
    config, graph, cache = run.config, run.graph, cache_folder(run.config.cache_dir)
    return HostCalls(
        rank=run.host_rank,
        functions=functions,
        retokenizers={
            call: Retokenizer(config.data, run.inputs, model, graph.main_model, cache)
            for call, model in graph.retokenized.items()
        },
        reward_models={
            key: (f"models.{model}", reward_weights(config)[model])
            for key, model in graph.reward_models.items()
        },
        environment_reward=run.inputs.environment_reward,
        leaves_out_none=config.reward.on_none != "invalid",
        kept_rows=config.train.batch_size,
        eval_samples=run.folder.eval_samples if config.eval.save_answers else None,
        function_results=results,
    )


def _exports(run: RunContext) -> dict[str, Export]:
    return {
        model: Export.of(model, run.specs[model], run.config, run.inputs, run.folder.export)
        for model in run.graph.trained
    }
