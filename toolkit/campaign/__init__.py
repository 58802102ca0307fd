"""Runs a grid of launches, and keeps one table of their results."""
