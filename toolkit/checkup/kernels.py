"""Checks every fast kernel against its torch reference, at the shapes of real models."""

from dataclasses import asdict
from typing import Any

from conf.schema import Config
from runtime.bootstrap import World
from search.plan.kernels import candidates, with_experts
from toolkit.checkup.setup import Finding, PartError, Setup, built_in_spec

# Shapes, each with a tp degree. Qwen3 has the norms of queries and keys.
_PARTS = {
    "cuda": (("qwen3-8b", 1), ("llama-3.1-70b", 8), ("qwen3-30b-a3b", 1)),
    "cpu": (("tiny", 1), ("tiny-moe", 1)),
}


def check(setup: Setup) -> list[Finding]:
    operations = [name for name, tried in with_experts(candidates(setup.config)).items() if tried]
    if not operations:
        return [Finding("ok", "kernels", "plain torch runs every operation")]
    try:
        return _check(setup, operations, "log", share=0.5)
    except PartError as error:
        findings = [Finding("FAILED", "kernels", str(error))]
    # A stray access ends the process. With one process for each operation, it hides no other.
    for number, operation in enumerate(operations):
        try:
            findings += _check(setup, [operation], operation, 2 / (len(operations) - number + 1))
        except PartError as error:
            findings.append(Finding("FAILED", operation, str(error).splitlines()[0]))
    return findings


def _check(setup: Setup, operations: list[str], log: str, share: float) -> list[Finding]:
    found = setup.on_ranks(f"{__name__}:compare", *operations, log=log, share=share)
    findings = [Finding("FAILED", "kernels", warning) for warning in found["warnings"]]
    for operation, error in found["errors"].items():
        name, dtype = found["kernels"][operation], setup.config.dtype
        text = f"{name} matches its twin in {dtype}; its largest error is {error:.2%} of the limit"
        findings.append(Finding("ok", operation, text))
    return findings


def compare(world: World, config: Config, *operations: str) -> dict[str, Any]:
    from runtime.kernel_check.choice import choose_kernels  # Loads torch, after the bootstrap.

    parts = [(built_in_spec(n), tp, world.rank % tp) for n, tp in _PARTS[config.cluster.device]]
    return asdict(choose_kernels(world.device, parts, world.all_gather, operations=operations))
