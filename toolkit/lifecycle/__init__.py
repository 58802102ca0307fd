"""The life of a run: preparing its folder, starting its jobs, and keeping them going."""
