"""A LoRA adapter's folder in PEFT's format. It needs no torch, so a launch can check one."""

from collections.abc import Iterator
from pathlib import Path

from conf.errors import InputError
from runtime.model.tensor_reader import FLOATS, StoredTensor, read_header
from search.plan.model.spec import ModelSpec
from search.plan.shards import Shapes, Slice, shard

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# An adapter's export is named for its model, with this ending.
ADAPTER_SUFFIX = "-adapter"
# Beside an adapter whose base has random weights: their seed. PEFT's config has no place for it.
RANDOM_BASE = "random_base.json"


def trained_slices(spec: ModelSpec) -> list[Slice]:
    """What an adapter's file holds: each A and B, and a score head."""
    return [piece for piece in shard(spec) if piece.param.trainable]


def peft_forms(piece: Slice) -> Iterator[Shapes]:
    """Each way in which PEFT may store the parameter, today's first.

    The experts' matrices are side by side along the rank. Older files have one for each expert and
    projection.
    """
    param = piece.param
    prefix = "base_model.model." + piece.name.removesuffix(param.name)
    for form in param.stored_as.forms or [(param.name,)]:
        if len(param.shape) < 3:
            yield {prefix + form[0]: param.stored_shape}
            continue
        (experts, rows, columns), is_b, parts = param.shape, is_lora_b(piece), len(form)
        if "{}" in form[0]:
            names = (prefix + name.format(n) for n in range(experts) for name in form)
            yield dict.fromkeys(names, (rows // parts, columns // parts if is_b else columns))
        else:
            shape = (rows, columns * experts) if is_b else (experts * rows, columns)
            yield {prefix + form[0]: shape}


def is_lora_b(piece: Slice) -> bool:
    return piece.param.role.endswith("_lora_b")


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

    def find(self, piece: Slice) -> dict[str, StoredTensor]:
        """Its tensors, by name. None are found for a score head that is left to the base."""
        forms = list(peft_forms(piece))
        form = next((each for each in forms if each.keys() & self._tensors.keys()), None)
        if not (form or piece.param.adapts):
            return {}
        return {name: self._checked(name, shape) for name, shape in (form or forms[0]).items()}

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if not (stored := self._tensors.get(name)):
            raise InputError(f"{self.path} lacks {name}, which {ADAPTER_CONFIG} implies.")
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
        placed = {name for piece in trained_slices(spec) for name in self.find(piece)}
        for name in sorted(self._tensors.keys() - placed):
            raise InputError(
                f"{self.path} holds {name}, for which this model has no place. Only adapters on "
                "the layers' linear weights are supported, and a score head on a model that "
                "scores. Merge it into its base with PEFT's merge_and_unload, and name that."
            )

    def has_head(self, spec: ModelSpec) -> bool:
        return any(self.find(piece) for piece in trained_slices(spec) if not piece.param.adapts)
