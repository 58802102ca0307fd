"""Reward functions, called in processes of their own, and text for a reward model."""
