"""Keeps measured profiles: one file for each kind of node and set of software versions."""

import hashlib
import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conf.errors import InputError
from conf.keys import Tag
from conf.schema import CacheKey, Config
from conf.site import cache_folder, installed_version, site_folder
from search.costs.datasheet import usable_cores
from search.costs.profile import Profile, layer_kinds
from search.plan.kernels import candidates
from search.plan.model.spec import ModelSpec

PROFILED_NODES = 2
_SOFTWARE = ("reshard", "torch", "megatron-core", "flash-attn")


def profiled(config: Config) -> Config:
    """Two nodes show every kind of link."""
    nodes = min(config.cluster.nodes, PROFILED_NODES)
    return replace(config, cluster=replace(config.cluster, nodes=nodes))


def file_name(config: Config) -> str:
    cluster, keys = profiled(config).cluster, CacheKey(config, Tag.PROFILE)
    hardware = [*keys.take("cluster", "hardware gpu_type partition constraint").values()]
    if cluster.launcher == "local":
        hardware += [_processor(), str(usable_cores())]
    identity: list[object] = [
        hardware,
        [*keys.take("cluster", "launcher threads cpus_per_device prefix").values()],
        sorted(keys.take("cluster", "env")["env"].items()),
        [*keys.take("runtime", "compile cuda_graphs deterministic").values()],
        [installed_version(name) for name in _SOFTWARE],
    ]
    if any((tried := candidates(config)).values()):
        identity += [[tried], [installed_version(name) for name in ("triton", "flash-attn-3")]]
    # The name holds what these come to, not how they are spelled.
    keys.take("cluster", "device nodes devices_per_node")
    keys.take("runtime", "dtype kernels")
    identity += keys.rest()
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    size = f"{cluster.nodes}x{cluster.devices_per_node}"
    return f"{cluster.device}-{size}-{config.dtype}-{digest}.json"


def own_file(config: Config) -> Path:
    return cache_folder(config.cache_dir) / "profiles" / file_name(config)


def known(config: Config) -> Profile | None:
    """All that the user's cache and the site's folder hold about this hardware."""
    site = site_folder()
    paths = [own_file(config), *([site / "profiles" / file_name(config)] if site else [])]
    if not (found := list(filter(None, map(read, paths)))):
        return None
    layers = {key: costs for each in reversed(found) for key, costs in each.layers.items()}
    kernels = {op: name for each in reversed(found) for op, name in each.kernels.items()}
    return replace(found[0], layers=layers, kernels=kernels)


def missing(profile: Profile | None, specs: Iterable[ModelSpec]) -> list[ModelSpec]:
    """The models that have a kind of layer which the profile lacks. A LoRA base is one too."""
    measured = profile.layers if profile else {}
    models = dict.fromkeys(each for spec in specs for each in (spec.base, spec))
    return [spec for spec in models if layer_kinds(spec).keys() - measured]


def read(path: Path) -> Profile | None:
    """A damaged file is as good as none: it is measured again."""
    with suppress(InputError):
        return Profile.load(path)
    return None


def add(path: Path, profile: Profile) -> None:
    """Saves the profile, with the layers that the file already holds."""
    if earlier := read(path):
        layers, notes = earlier.layers | profile.layers, profile.notes or earlier.notes
        kernels = earlier.kernels | profile.kernels
        profile = replace(profile, layers=layers, notes=notes, kernels=kernels)
    profile.save(path)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
