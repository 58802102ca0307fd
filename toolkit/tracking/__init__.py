"""Copies a run's metrics to Weights & Biases.

The ranks know nothing of it. Another process reads metrics.jsonl and eval.jsonl, asks W&B for its
last step, and sends the later ones. That works from any machine, at any time, and again.
"""
