"""The master, and the messages between it and the workers. Never imports torch."""
