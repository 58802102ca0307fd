"""Rollouts: continuous batching over a paged KV cache. Start at `engine.Engine`."""
