"""Infer and train calls. Each dp replica works on the samples that it is given."""

from collections.abc import Mapping
from dataclasses import dataclass

from conf.sections import Train
from runtime.algorithms.loading import Functions
from runtime.distributed.mesh import Mesh
from runtime.distributed.network import Network
from runtime.importance import DecoupledLoss
from runtime.inference import infer
from runtime.loss_head import LossHead
from runtime.model.stage import Stage
from runtime.samples import Results
from runtime.training.optimizer import learning_rate
from runtime.transport.requests import Reply
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.model_registry import ModelRegistry
from runtime.worker.sample_store import Columns
from search.plan.batching import Unit, micro_batches
from search.plan.graph import Kind
from search.plan.placement import Placement
from search.plan.schedule import Action


@dataclass(kw_only=True)
class ModelCalls:
    """Runs a model's calls on this rank's shard of the call's layout."""

    models: ModelRegistry
    network: Network
    placements: Mapping[str, Placement]
    functions: Functions
    # The temperature of all log-probs.
    temperature: float
    train: Train
    # By model: its peak learning rate if that is not `train.lr`; a reward model's pad token.
    lrs: Mapping[str, float | None]
    pad_tokens: Mapping[str, int | None]

    def perform(self, action: Action, loader: BatchLoader) -> tuple[Columns, Reply]:
        """Runs a call. One rank of each replica returns the keys that it wrote, and reports."""
        assert action.model and action.layout and loader.call.model
        call = loader.call
        splits = call.needs_placing and self.placements[call.name].sequence_parallel
        mesh = Mesh(self.network, action.layout, sequence_parallel=splits)
        weights = self.models.weights(action.model, action.layout, base_only=call.base_only)
        if call.kind is Kind.EMA:
            self.models.update_ema(loader.call.model, weights, call.rate)
            return {}, Reply()
        if call.kind is Kind.TRAIN and not loader.request.evaluating:
            return {}, self._train(mesh, loader)
        return self._infer(Stage(weights, mesh, adapters=not call.base_only), loader)

    def _infer(self, stage: Stage, loader: BatchLoader) -> tuple[Columns, Reply]:
        loss_head = self._loss_head(stage.mesh, loader)
        [batches] = self._micro_batches(loader, loader.units(loss_head.samples))
        infer(stage, loss_head, batches)
        if not stage.mesh.keeps_results:
            return {}, Reply()
        return loss_head.results.columns(), Reply(means=loss_head.results.metrics())

    def _train(self, mesh: Mesh, loader: BatchLoader) -> Reply:
        model = loader.call.model or ""
        loss_head = self._loss_head(mesh, loader)
        units = loader.units(loss_head.samples)
        minibatches = self._micro_batches(loader, units)
        peak = self.lrs[model]
        lr = learning_rate(self.train, self.train.lr if peak is None else peak, loader.request.step)
        counts = mesh.keeps_results and loader.request.skipped
        skipped = self._micro_batches(loader, units, skipped=True) if counts else ()
        overall = self.models.trainers[model].train(loss_head, minibatches, lr, skipped)
        reply = Reply(means=loss_head.results.metrics() if mesh.keeps_results else {})
        # The loss is a mean of the minibatches' means, which every rank knows.
        reply.means.pop("loss", None)
        if mesh.keeps_results and mesh.dp_rank == 0:
            reply.totals["skipped_updates"] = int(overall.pop("skipped_updates"))
            reply.means |= {name: (value, 1) for name, value in overall.items()}
        return reply

    def _micro_batches(
        self, loader: BatchLoader, minibatches: list[list[Unit]], *, skipped: bool = False
    ) -> list[list[list[Unit]]]:
        """For each minibatch, the micro-batches of the samples that it runs, or that it skips."""
        max_tokens = self.placements[loader.call.name].micro_batch_tokens
        skips = set(loader.request.skipped)
        return [
            micro_batches([u for u in units if (u.samples[0] in skips) == skipped], max_tokens)
            for units in minibatches
        ]

    def _loss_head(self, mesh: Mesh, loader: BatchLoader) -> LossHead:
        # The last stage reads all the call's keys, and the stages before it only the tokens.
        stages = mesh.pipeline[-1:] if mesh.last else mesh.pipeline[:-1]
        readers = [rank for member in stages for rank in mesh.layout.group(member, "tp")]
        correction, first_update = loader.call.correction, loader.request.minibatches[0]
        return LossHead(
            samples=loader.samples(readers, tokens_only=not mesh.last),
            results=Results(loader.call),
            fn=self.functions[loader.call.fn] if loader.call.fn else None,
            temperature=self.temperature,
            pad_token=self.pad_tokens.get(loader.call.model or ""),
            decoupled=DecoupledLoss(correction, first_update) if correction else None,
        )
