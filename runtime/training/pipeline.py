"""Megatron's non-interleaved 1F1B pipeline schedule, for micro-batches of any lengths."""

from collections.abc import Callable, Sequence

from torch import Tensor

from runtime.model.stage import Stage
from runtime.training.idle_pass import IdlePass
from runtime.training.micro_batch import MicroBatch


def one_forward_one_backward(
    stage: Stage, batches: Sequence[MicroBatch | IdlePass], on_layer_done: Callable[[int], None]
) -> None:
    """Runs this stage's passes. In the last backward pass, each layer calls `on_layer_done`."""
    mesh, count = stage.mesh, len(batches)
    warmup = min(mesh.layout.pp - 1 - mesh.pp_rank, count)
    previous, following = None if mesh.first else mesh.previous, None if mesh.last else mesh.next

    def send_recv(peer: int | None, send: Tensor | None = None, recv: int = count) -> Tensor | None:
        """Sends, and receives micro-batch `recv` if there is one. Done apart, they can deadlock."""
        if peer is None:
            return None
        buffer = stage.activations(len(batches[recv].pack)) if recv < count else None
        mesh.network.exchange(*([] if each is None else [(each, peer)] for each in (send, buffer)))
        return buffer

    def backward(n: int, grad: Tensor | None) -> Tensor:
        return batches[n].backward(grad, on_layer_done if n == count - 1 else None)

    for n in range(warmup):
        send_recv(following, batches[n].forward(send_recv(previous, recv=n)))
    hidden = send_recv(previous, recv=warmup)
    for n in range(count - warmup):  # The steady state.
        grad = send_recv(following, batches[n + warmup].forward(hidden), recv=n)
        hidden = send_recv(previous, backward(n, grad), recv=n + warmup + 1)
    for n in range(count - warmup, count):  # The cooldown.
        send_recv(previous, backward(n, send_recv(following, recv=n)))
