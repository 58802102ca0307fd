launcher: slurm
device: cuda
hardware: a100
devices_per_node: 8
