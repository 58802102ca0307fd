launcher: slurm
device: cuda
hardware: h100
devices_per_node: 8
