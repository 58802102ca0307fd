"""Chooses a job's kernels: each is checked against its twin on the real device, on every rank."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch

from conf.errors import InputError
from conf.site import installed_version
from runtime.devices.device import Device
from runtime.kernel_check.cases import KernelCase
from runtime.kernels.table import load
from search.plan.kernels import (
    EXPERT_OPERATIONS,
    FLASH_2,
    FLASH_3,
    OPERATIONS,
    TRITON,
    TWIN,
    with_experts,
)
from search.plan.model.spec import ModelSpec

# A model, a tp degree, and a tp rank.
TpShard = tuple[ModelSpec, int, int]
_PACKAGES = {FLASH_2: "flash-attn", FLASH_3: "flash-attn-3"}
_SEE = "See docs/gpus.md."
_REMEDIES = {
    TRITON: f"The nodes need `pip install '.[gpu]'`, gcc and Python's headers. {_SEE}",
    **dict.fromkeys(_PACKAGES, f"Build it again for this torch, or uninstall it. {_SEE}"),
}
# A rival must take under this share of the default's time, so that noise seldom decides.
_CLEARLY_FASTER = 0.95
_TIMED = {"contexts": (8192,) * 128, "rows": ((512, (3584,)),) * 2, "windows": (None,)}
# Runs are queued several at once, so that the GPU does not wait for their launches.
_REPEATS, _QUEUED = 3, 5


class Verdict(TypedDict):
    """What one rank found of one implementation."""

    failure: str | None
    # The largest distance from the twin, in tolerances.
    error: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class KernelChoice:
    # The implementation of each operation.
    kernels: dict[str, str]
    # How far each fast one is from its twin, in tolerances.
    errors: dict[str, float]
    warnings: list[str]


def choose_kernels(
    device: Device,
    shards: Collection[TpShard],
    all_gather: Callable[[Any], list[Any]] = lambda value: [value],
    priced: Mapping[str, str] | None = None,
    operations: Collection[str] = (*OPERATIONS, *EXPERT_OPERATIONS),
) -> KernelChoice:
    """Sets `device.kernels`. The ranks `all_gather` their verdicts, so that all choose the same.

    What the plan was `priced` with is kept if it passes, so that a restart does not choose anew.
    All but `operations` get their twins. Those of experts are left out if no rank has experts.
    """
    cases = [
        KernelCase(device=device, spec=spec, layer=layer, tp=tp, tp_rank=tp_rank)
        for spec, tp, tp_rank in shards
        for layer in _distinct_layers(spec)
    ]
    deterministic = torch.are_deterministic_algorithms_enabled()
    verdicts: dict[str, dict[str, Verdict]] = {}
    for operation, names in with_experts(device.settings.kernels).items():
        names = [n for n in names if n not in _PACKAGES or installed_version(_PACKAGES[n])]
        names = names if operation in operations else []
        settled = (priced or {}).get(operation)
        names.sort(key=lambda name: name != settled)
        timed = len(names) > 1 and settled not in names and not deterministic
        used = [case for case in cases if case.uses(operation)]
        verdicts[operation] = {name: _check(operation, name, used, timed) for name in names}
    everyone = all_gather([verdicts, device.warnings, any(spec.experts for spec, _, _ in shards)])
    by_rank, warnings, experts = zip(*everyone, strict=True)
    needed = [each for each in verdicts if any(experts) or each not in EXPERT_OPERATIONS]
    choice = _agree([{operation: each[operation] for operation in needed} for each in by_rank])
    choice.warnings.extend(dict.fromkeys(text for texts in warnings for text in texts))
    device.use_kernels(choice.kernels)
    device.take_peak_bytes()
    return choice


def _distinct_layers(spec: ModelSpec) -> Collection[int]:
    """One layer of each size. Every case tries a rope and a window, whatever its layer has."""
    layers = enumerate(spec.layers)
    return {(replace(a, rope=None, window=None), mlp): n for n, (a, mlp) in layers}.values()


def _check(operation: str, name: str, cases: Sequence[KernelCase], timed: bool) -> Verdict:
    try:
        implementation = load(operation, name)
        error = max((case.error(operation, implementation) for case in cases), default=0.0)
        if error > 1:
            failure = f"it is {error:.3g} times the tolerance away from its twin."
            return Verdict(failure=failure, error=0.0, seconds=0.0)
        seconds = sum(_seconds(case, operation, implementation) for case in cases if timed)
        return Verdict(failure=None, error=error, seconds=seconds)
    except Exception as error:  # Compilers and foreign binaries fail in ways of their own.
        # The end of a compiler's message names the cause.
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        if cases:
            _check_device_survived(cases[0].device, f"{operation} by {name}", failure)
        return Verdict(failure=failure, error=0.0, seconds=0.0)


def _seconds(case: KernelCase, operation: str, implementation: Any) -> float:
    trial = getattr(replace(case, **_TIMED), operation)()  # type: ignore[arg-type]
    trial(implementation)

    def runs() -> None:
        for _ in range(_QUEUED):
            trial(implementation)

    return min(case.device.seconds_of(runs) for _ in range(_REPEATS))


def _check_device_survived(device: Device, kernel: str, failure: str) -> None:
    try:
        device.synchronize()
    except torch.AcceleratorError:
        raise InputError(
            f"The check of {kernel} left the GPU unusable: {failure} Launch again with "
            "runtime.kernels=torch; if that fails too, the GPU is at fault."
        ) from None


def _agree(everyone: list[dict[str, dict[str, Verdict]]]) -> KernelChoice:
    """Takes the first implementation that passed on all ranks, or one that is clearly faster."""
    choice = KernelChoice(kernels={}, errors={}, warnings=[])
    replaced: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for operation in everyone[0]:
        by_rank = [each[operation] for each in everyone]
        seconds, failures = {}, {}
        for name in dict.fromkeys(name for verdicts in by_rank for name in verdicts):
            reasons = [v[name]["failure"] if name in v else "it is not installed." for v in by_rank]
            if any(reasons):
                failures[name] = next(f"rank {n}: {why}" for n, why in enumerate(reasons) if why)
            else:
                seconds[name] = sum(verdicts[name]["seconds"] for verdicts in by_rank)
        chosen = next(iter(seconds), TWIN)
        if seconds and min(seconds.values()) < _CLEARLY_FASTER * seconds[chosen]:
            chosen = min(seconds, key=seconds.__getitem__)
        choice.kernels[operation] = chosen
        if chosen != TWIN:
            choice.errors[operation] = max(verdicts[chosen]["error"] for verdicts in by_rank)
        for name, why in failures.items():
            replaced[name, chosen, why].append(operation)
    choice.warnings.extend(
        f"{chosen} replaces {name} for {', '.join(operations)}: the check failed on "
        f"{why.rstrip('.')}. Results are the same, but may come slower. {_REMEDIES.get(name, _SEE)}"
        for (name, chosen, why), operations in replaced.items()
    )
    return choice
