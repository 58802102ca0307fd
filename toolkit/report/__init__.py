"""Explains a run or a campaign in one HTML file that needs no network."""
