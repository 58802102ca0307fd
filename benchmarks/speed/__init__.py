"""The speed table of docs/performance.md. Every figure is a ratio from one run."""
