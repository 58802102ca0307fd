"""The pipeline schedule and the sharded optimizer."""
