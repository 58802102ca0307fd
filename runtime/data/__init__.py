"""Reads, checks and tokenizes data on the login node, and serves its rows to the ranks."""
