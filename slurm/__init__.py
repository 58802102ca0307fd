"""Gets ranks started, on a Slurm cluster or on this machine."""
