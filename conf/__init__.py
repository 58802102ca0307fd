"""Hydra configuration files and their typed schema."""
