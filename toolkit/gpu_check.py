"""Test the whole CUDA path on one GPU, offline, in under 8 minutes; end with one table.

  python -m toolkit.gpu_check
  python -m toolkit.gpu_check kernels rates
  python -m toolkit.gpu_check --rehearse

kernels     every fast kernel against its twin, in bf16
ranks       four NCCL ranks on the one GPU: tp, pp, ep, reallocation, captured collectives, teardown
profiler    the profiler on two such ranks
learning    a real launch whose reward must rise
rates       FLOP utilisation in training, and decoding's share of the memory's bandwidth
prediction  a real launch's predicted time and memory beside the measured

A part that fails or hangs stops no other. Exit status: 0 sound, 1 a test failed,
2 no GPU or bad input.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from multiprocessing import get_context
from pathlib import Path

from conf.errors import InputError, suggestion
from conf.files import write_document
from conf.schema import Config
from toolkit.terminal import cli

# Time limits. The first four parts time nothing, so they run at once: 450 s in all.
_TOGETHER = {"kernels": 210, "ranks": 210, "profiler": 210, "learning": 210}
_ALONE = {"rates": 110, "prediction": 130}
# A rehearsal's ranks may be sharing two cores.
_REHEARSAL_PATIENCE = 3
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts and talks over sockets.
_OWN_HOST = ["sh", "-c", 'exec env NCCL_HOSTID="rank-$$" "$@"', "sh"]
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def main(argv: list[str]) -> int:
    parser, limits = cli.parser_for("gpu_check", __doc__), _TOGETHER | _ALONE
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--rehearse", action="store_true", help="the same code on CPU, with no GPU")
    parser.add_argument("--folder", help="for the logs and findings.json; by default, under runs/")
    arguments = parser.parse_args(argv)
    for name in set(arguments.parts) - limits.keys():
        raise InputError(f"{name} is not one of {', '.join(limits)}.{suggestion(name, limits)}")

    from toolkit.checkup.setup import Finding, new_folder
    from toolkit.checkup.suite import run_part

    started, chosen = time.monotonic(), arguments.parts or list(limits)
    device = "cpu" if arguments.rehearse else _require_gpu()
    folder = new_folder(arguments.folder, "gpu-check")
    patience = _REHEARSAL_PATIENCE if arguments.rehearse else 1
    configs = {name: _config_of(name, device, folder) for name in chosen}
    print(f"Checking {', '.join(chosen)}. The logs are in {folder}.", flush=True)
    findings = []
    for names in (_TOGETHER, *([name] for name in _ALONE)):
        with ProcessPoolExecutor(len(names), get_context("spawn")) as pool:
            running = {
                name: pool.submit(run_part, name, configs[name], folder, limits[name] * patience)
                for name in names
                if name in chosen
            }
        for name, part in running.items():
            lost = part.exception()
            findings += [Finding("FAILED", name, repr(lost))] if lost else part.result()

    failed, seconds = sum(each.verdict == "FAILED" for each in findings), time.monotonic() - started
    document = {"device": device, "seconds": seconds, "findings": list(map(asdict, findings))}
    write_document(folder / "findings.json", document)
    print("", *findings, sep="\n")
    where = "A rehearsal on CPU, which shows nothing about a GPU" if device == "cpu" else "One GPU"
    print(f"{where}: {failed} of {len(findings)} failed, in {seconds:.0f} s.")
    return int(failed > 0)


def _require_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} sees no GPU. Run this on a machine with one and with a "
            "CUDA build of torch, or add --rehearse (to make: ARGS=--rehearse)."
        )
    return "cuda"


def _config_of(part: str, device: str, folder: Path) -> Config:
    from conf.compose import compose

    kernels = "triton" if (part, device) == ("kernels", "cpu") else "auto"
    config = compose(["cluster=local", f"cluster.device={device}", f"runtime.kernels={kernels}"])
    # All parts share what Triton has compiled.
    env = {"TRITON_CACHE_DIR": str(folder / "triton"), "NCCL_DEBUG": "WARN"}
    gpu = 0 if device == "cuda" else None
    cluster = replace(
        config.cluster, nodes=1, devices_per_node=1, threads=1, gpu_index=gpu, env=env
    )
    if part in ("ranks", "profiler"):
        nodes = 2 if part == "ranks" else 1
        cluster = replace(
            cluster, nodes=nodes, devices_per_node=2, prefix=_OWN_HOST, env=env | _LOOPBACK
        )
    return replace(config, cluster=cluster, cache_dir=str(folder / part / "cache"))


if __name__ == "__main__":
    cli.run(main)
