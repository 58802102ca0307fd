"""Tools and environments, run beside decoding. Nothing here imports torch.

A rank's `client` talks to one `server` process, which parses turns and renders results, so that
decoding never waits for the interpreter. The user's code runs only in `worker` processes.
"""
