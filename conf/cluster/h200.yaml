launcher: slurm
device: cuda
hardware: h200
devices_per_node: 8
