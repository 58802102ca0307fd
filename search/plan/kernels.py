"""The fused operations and their implementations, by name. The estimator prices by these."""

from collections.abc import Mapping
from typing import TypeVar

from conf.schema import Config

# Plain torch operators. Every other implementation is checked against this twin.
TWIN = "torch"
TRITON, CUBLAS, TORCH_FLASH = "triton", "cublas", "torch-flash"
FLASH_2, FLASH_3 = "flash-attn-2", "flash-attn-3"
# Used only where they are installed and faster.
OPTIONAL = (FLASH_3, FLASH_2)

TRITON_OPERATIONS = ("norm", "rope", "swiglu", "paged_attention", "logprobs", "sample")
OPERATIONS = (*TRITON_OPERATIONS, "attention", "matmul")
# Only a job whose models have experts checks and records these.
EXPERT_OPERATIONS = ("route", "dispatch", "grouped_matmul")
TWINS = dict.fromkeys(OPERATIONS, TWIN)

Choice = TypeVar("Choice")


def with_experts(choices: Mapping[str, Choice]) -> dict[str, Choice]:
    """Adds the operations of experts that `choices` lacks. They go as the dense MLP's does."""
    if "swiglu" not in choices:
        return dict(choices)
    return {**choices, **{each: choices.get(each, choices["swiglu"]) for each in EXPERT_OPERATIONS}}


def candidates(config: Config) -> dict[str, list[str]]:
    """For each operation, what a job tries before it settles for the twin. The default is first."""
    setting, cuda = config.runtime.kernels, config.cluster.device == "cuda"
    found: dict[str, list[str]] = {operation: [] for operation in OPERATIONS}
    if setting == "triton" or (setting == "auto" and cuda):
        for operation in TRITON_OPERATIONS:
            found[operation].append(TRITON)
    if cuda and config.dtype == "bfloat16":
        # It is torch's own operator, and its twin would multiply without tensor cores.
        found["matmul"].append(CUBLAS)
        if setting != "torch":
            found["attention"].append(TORCH_FLASH)
        if setting == "auto":
            found["attention"] += OPTIONAL
            # flash-attn 2 takes only pages of 256 tokens.
            found["paged_attention"].append(FLASH_3)
    return found


def expected(config: Config) -> dict[str, str]:
    """What runs on a default install where every check passes."""
    return {operation: [*names, TWIN][0] for operation, names in candidates(config).items()}


def differences(running: Mapping[str, str], priced: Mapping[str, str]) -> str:
    """Such as `sample by torch, not triton`. Empty if there is none."""
    priced = with_experts(priced)
    return "; ".join(
        f"{operation} by {name}, not {priced[operation]}"
        for operation, name in running.items()
        if priced.get(operation, name) != name
    )
