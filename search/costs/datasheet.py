"""Profiles that need no measurement: from a GPU's stated rates, or a CPU's typical ones."""

import os
import re
from functools import partial

from conf.errors import InputError
from conf.schema import Config
from search.costs import constants
from search.costs.constants import CARDS, Card
from search.costs.curve import Curve
from search.costs.network import Interconnect, Link
from search.costs.profile import Profile, Rates, Techniques
from search.plan.kernels import expected

# Each card's names, with or without the gigabytes that it is sold by.
_SPELLINGS = {
    **dict.fromkeys(("h100", "h10080"), "h100"),
    **dict.fromkeys(("h200", "h200141"), "h200"),
    **dict.fromkeys(("a100", "a10080"), "a100"),
    "a10040": "a100-40gb",
}


def exact_card(hardware: str | None) -> str | None:
    """The preset that a name such as `NVIDIA A100-SXM4-40GB` or `h100_80gb` means.

    The presets are whole SXM cards. A GH200, a PCIe or NVL card and a MIG slice differ from them in
    memory, speed and links.
    """
    bare = re.sub(
        r"nvidia|tesla|[dh]gx|sxm([45](?!0))?|hbm\de?|[\W_]", "", (hardware or "").lower()
    )
    return _SPELLINGS.get(re.sub(r"(?<=\d)g(i?b)?$", "", bare))


def find_card(hardware: str | None) -> str | None:
    """The preset of the same family, for a first guess at a card that will be measured."""
    name = (hardware or "").lower()
    found = next((card for card in CARDS if card in name), None)
    return "a100-40gb" if found == "a100" and "40" in name else found


def datasheet(config: Config) -> Profile:
    if config.cluster.device == "cpu":
        return _cpu_profile(config)
    name = exact_card(config.cluster.hardware)
    if name is None:
        raise InputError(
            f"There is no datasheet for cluster.hardware={config.cluster.hardware or 'null'}. "
            f"There are those of the SXM cards {', '.join(CARDS)}. A launch with profile=auto "
            "measures any card. For a rough plan, name the nearest one and set "
            "cluster.device_memory_gb."
        )
    return gpu_profile(name, CARDS[name], config)


def nearest_datasheet(config: Config, hardware: str | None) -> Profile:
    """A first guess at hardware that will be measured. An unknown GPU counts as an A100."""
    if config.cluster.device == "cpu":
        return _cpu_profile(config)
    name = find_card(hardware) or "a100"
    return gpu_profile(name, CARDS[name], config)


def gpu_profile(name: str, card: Card, config: Config) -> Profile:
    matmul = card.matmul / (constants.FP32_SLOWDOWN if config.dtype == "float32" else 1)
    host_share = constants.NODE_MEMORY_RATE / config.cluster.devices_per_node
    link = partial(Link.rated, message_seconds=constants.NCCL_MESSAGE_SECONDS)
    return Profile(
        source="datasheet",
        hardware=name,
        device="cuda",
        dtype=config.dtype,
        memory_gb=card.memory_gb,
        rates=Rates(
            matmul=matmul * constants.MATMUL_EFFICIENCY,
            attention=matmul * constants.ATTENTION_EFFICIENCY,
            memory=card.memory,
            host=card.host,
            streaming=min(card.host * constants.DUPLEX_EFFICIENCY, host_share / 2),
            kernel_seconds=constants.GPU_KERNEL_SECONDS,
            launch_seconds=constants.GPU_LAUNCH_SECONDS,
        ),
        overheads=constants.GPU_OVERHEADS,
        techniques=Techniques(graph_capture=config.runtime.cuda_graphs),
        kernels=expected(config),
        network=Interconnect(
            within=link(latency=constants.NVLINK_LATENCY, bandwidth=card.nvlink),
            across=link(latency=constants.ADAPTER_LATENCY, bandwidth=card.adapter),
            adapters=config.cluster.devices_per_node,
        ),
    )


def usable_cores() -> int:
    """The cores that this process may run on. A rank's compute thread may be bound to fewer."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(os.getpid()))
    return os.cpu_count() or 1


def machine_memory_gb() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9


def _cpu_profile(config: Config) -> Profile:
    """Every node is taken to have this machine's cores and memory."""
    cluster, cores = config.cluster, usable_cores()
    local = cluster.launcher == "local"
    ranks_per_host = cluster.devices if local else cluster.devices_per_node
    threads = cluster.threads or max(1, cores // ranks_per_host)
    matmul = threads * constants.CPU_MATMUL[config.dtype]
    memory = constants.CPU_MEMORY * threads**0.5
    return Profile(
        source="datasheet",
        hardware="cpu",
        device="cpu",
        dtype=config.dtype,
        memory_gb=machine_memory_gb(),
        rates=Rates(
            matmul=matmul,
            attention=matmul / constants.CPU_ATTENTION_SLOWDOWN,
            memory=memory,
            host=memory / 2,  # A copy both reads and writes.
            kernel_seconds=constants.CPU_KERNEL_SECONDS,
            launch_seconds=0.0,
        ),
        overheads=constants.CPU_OVERHEADS,
        network=Interconnect(
            within=Link.rated(**constants.GLOO_WITHIN),
            across=Link.rated(**constants.GLOO_ACROSS),
            adapters=1,
        ),
        crowding=Curve((max(1, cores // threads),), (1.0,)),
        one_host=local,
        kernels=expected(config),
    )
