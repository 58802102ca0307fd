launcher: slurm
