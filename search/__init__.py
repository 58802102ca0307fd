"""Prices plans and searches for the fastest. Never imports torch."""
