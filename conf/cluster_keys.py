"""The devices, and how to get them."""

from dataclasses import dataclass

from conf.keys import key


@dataclass(frozen=True, kw_only=True)
class Cluster:
    launcher: str = key("local", "How ranks start.", choices=("local", "slurm"))
    nodes: int = key(1, "Nodes.", least=1)
    devices_per_node: int = key(1, "Devices on each node; one rank each.", least=1)
    device: str = key("cpu", "The kind of device.", choices=("cpu", "cuda"))
    hardware: str | None = key(None, "The GPU's model, for `profile=datasheet` and the cache.")
    device_memory_gb: float | None = key(
        None, "Memory of one device, in GB of 10^9 bytes. Unset: the profile's.", above=0
    )
    threads: int | None = key(
        None, "Compute threads of a rank. Unset: its share of the cores.", least=1
    )
    allocation: str = key(
        "auto",
        "Submit new jobs, or run as steps of the current one.",
        choices=("auto", "new", "current"),
    )
    partition: str | None = key(None, "Slurm's partition.")
    account: str | None = key(None, "Slurm's account.")
    qos: str | None = key(None, "Slurm's quality of service.")
    time: str | None = key(None, "Slurm's time limit, as Slurm spells it.")
    mpi: str | None = key(None, "The plugin for `srun --mpi`.")
    host_suffix: str = key("", "Appended to rank 0's hostname to reach it on the fast network.")
    gpu_index: int | None = key(
        None, "The CUDA device of every rank, where Slurm binds one a task. Unset: its local rank."
    )

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node
