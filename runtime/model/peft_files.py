"""A LoRA adapter's folder in PEFT's format. It needs no torch, so a launch can check one."""

from pathlib import Path

from conf.errors import InputError
from runtime.model.tensor_reader import FLOATS, StoredTensor, read_header
from search.plan.model.spec import ModelSpec
from search.plan.shards import Slice, shard

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# An adapter's export is named for its model, with this ending.
ADAPTER_SUFFIX = "-adapter"


def trained_slices(spec: ModelSpec) -> list[Slice]:
    """What an adapter's file holds: each A and B, and a score head."""
    return [piece for piece in shard(spec) if piece.param.trainable]


def peft_name(piece: Slice) -> str:
    return f"base_model.model.{piece.name}"


class AdapterFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ADAPTER_WEIGHTS
        if not self.path.exists():
            pickled = (
                " Its .bin file is a pickle, which can run code and is never opened. If you trust "
                "it, load the adapter in PEFT and call save_pretrained."
            )
            advice = pickled if any(folder.glob("adapter_model*.bin")) else ""
            raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}.{advice}")
        self._tensors = read_header(self.path)

    def find(self, piece: Slice) -> StoredTensor | None:
        """None for a score head that the adapter leaves to its base."""
        name, shape = peft_name(piece), piece.param.stored_shape
        if not (stored := self._tensors.get(name)):
            if piece.param.adapts:
                raise InputError(f"{self.path} lacks {name}, which {ADAPTER_CONFIG} implies.")
            return None
        if stored.shape != shape:
            raise InputError(
                f"{name} in {self.path} has the shape {list(stored.shape)}, and {ADAPTER_CONFIG} "
                f"and the base imply {list(shape)}. Is it an adapter of another model?"
            )
        if stored.dtype not in FLOATS:
            raise InputError(f"{name} in {self.path} is quantized ({stored.dtype}): not supported.")
        return stored

    def check(self, spec: ModelSpec) -> None:
        """Refuses a file that lacks any adapter of the spec's, or holds anything else."""
        placed = {peft_name(piece) for piece in trained_slices(spec) if self.find(piece)}
        for name in sorted(self._tensors.keys() - placed):
            raise InputError(
                f"{self.path} holds {name}, for which this model has no place. Only adapters on "
                "the layers' linear weights are supported, and a score head on a model that "
                "scores. Merge it into its base with PEFT's merge_and_unload, and name that."
            )

    def has_head(self, spec: ModelSpec) -> bool:
        return any(self.find(piece) for piece in trained_slices(spec) if not piece.param.adapts)
