"""The most disk space that a run's checkpoints and exports take, and whether that is free."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from conf.schema import ELEMENT_BYTES, Config
from runtime.model.peft_files import trained_slices
from search.advice import gigabytes
from search.estimate.problem import GB
from search.plan.graph import Graph, Kind
from search.plan.model.spec import ModelSpec
from search.plan.plan import Plan
from search.plan.routing_replay import record_bytes
from search.plan.schedule import homes
from search.plan.shards import shard, stored_forms

# Upper bounds: a tensor's entry in a file's header, and a folder's manifest or configs.
_ENTRY_BYTES, _SMALL_FILES_BYTES = 150, 16_000
# A tokenizer's files, for each token of the vocabulary.
_TOKENIZER_BYTES = 160
# A begun answer's token with its log-prob.
_ANSWER_TOKEN_BYTES = 12


@dataclass(frozen=True, kw_only=True)
class DiskUse:
    checkpoint_bytes: int
    keep: int
    keeps_best: bool
    export_bytes: int

    @staticmethod
    def of(config: Config, graph: Graph, specs: dict[str, ModelSpec], plan: Plan) -> "DiskUse":
        trains, settings = config.train.steps > 0, config.checkpoint
        element = ELEMENT_BYTES[settings.export_dtype or config.dtype]
        exported = graph.trained if trains and settings.final else ()
        return DiskUse(
            checkpoint_bytes=_checkpoint_bytes(config, graph, specs, plan) if trains else 0,
            keep=settings.keep,
            keeps_best=bool(settings.keep_best),
            export_bytes=sum(_export_bytes(specs[model], element) for model in exported),
        )

    @property
    def total_bytes(self) -> int:
        """A new checkpoint or export is whole before the old one goes, and they take turns."""
        kept = (self.keep + self.keeps_best) * self.checkpoint_bytes + self.export_bytes
        return kept + max(self.checkpoint_bytes, self.export_bytes)

    def describe(self) -> str:
        best = ", the best" * self.keeps_best
        export = f", and {_spell(self.export_bytes)} for the export" * bool(self.export_bytes)
        if self.export_bytes > self.checkpoint_bytes:
            export += ", twice while a later one replaces it"
        return (
            f"The disk needs at most {_spell(self.total_bytes)}: {_spell(self.checkpoint_bytes)} "
            f"for each checkpoint ({self.keep} kept{best} and one being written){export}."
        )

    def shortage(self, run_dir: str | None) -> str:
        """A warning if the run's file system lacks the room. It knows nothing of quotas."""
        run = Path(run_dir or "runs").expanduser().absolute()
        nearest = next(path for path in (run, *run.parents) if os.path.exists(path))
        free, held = shutil.disk_usage(nearest).free, 0
        for pattern in ("checkpoints/step-*/*", "export/*/*"):
            held += sum(path.lstat().st_size for path in run.glob(pattern))
        if free + held >= self.total_bytes:
            return ""
        return (
            f"{nearest} has {_spell(free)} free, and checkpoints and exports may take "
            f"{_spell(self.total_bytes - held)} more. Lower checkpoint.keep, make room, or choose "
            "another run_dir."
        )


def _checkpoint_bytes(config: Config, graph: Graph, specs: dict[str, ModelSpec], plan: Plan) -> int:
    total, layouts = _SMALL_FILES_BYTES + _ENTRY_BYTES * config.cluster.devices, homes(graph, plan)
    for model in graph.updated:
        pieces, layout = trained_slices(specs[model]), layouts[model]
        # dp cuts each bucket: a layer, its experts, the embedding, the head, and a stage's small
        # parameters. ep also cuts each parameter of experts.
        apart = sum(piece.param.replicas == "edp" for piece in pieces)
        buckets = len(specs[model].layers) + apart + 2 + layout.pp
        entries = layout.tp * (len(pieces) + buckets * (layout.dp - 1))
        # In fp32: the weights, and AdamW's two moments.
        kinds = 3 if model in graph.trained else 1
        total += kinds * (4 * sum(piece.size for piece in pieces) + _ENTRY_BYTES * entries)
    for call in (call for call in graph.calls.values() if call.kind is Kind.GENERATE):
        tokens = config.generation.max_new_tokens + 2
        prompt = config.workload.prompt_tokens or config.data.max_prompt_tokens
        records = (prompt + tokens) * record_bytes(call, specs[call.model or ""])
        begun = graph.staleness.max_age * config.rows_per_step * call.samples_per_row
        total += begun * (tokens * _ANSWER_TOKEN_BYTES + records)
    return total


def _export_bytes(spec: ModelSpec, element_bytes: int) -> int:
    """Under LoRA, of the merged model and of the adapter, which is in fp32."""
    folders = [(shard(spec.base), element_bytes), *[(trained_slices(spec), 4)] * spec.has_lora]
    total = len(folders) * (_TOKENIZER_BYTES * spec.vocab + _SMALL_FILES_BYTES)
    for pieces, each in folders:
        tensors = sum(max(map(len, stored_forms(piece))) for piece in pieces)
        total += each * sum(piece.size for piece in pieces) + 2 * _ENTRY_BYTES * tensors
    return total


def _spell(size: int) -> str:
    return gigabytes(size / GB)
