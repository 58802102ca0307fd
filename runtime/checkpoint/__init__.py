"""Weights on disk: pretrained models, checkpoints and exports."""
