"""Samples whose advantage is zero. They skip the model, and still count in the loss's mean."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from conf.errors import InputError
from runtime.algorithms.batch import Output
from runtime.errors import algorithm_backward
from runtime.loss_head import LossHead
from runtime.samples import Column
from search.plan.graph import Call, Graph


def zero_advantages(
    graph: Graph, call: Call, rows: int, columns: Mapping[str, Column]
) -> list[int]:
    """The samples that `call` skips. A key has a number for each row, sample or token."""
    shares = {key: call.samples_per_row // graph.samples_per_row(key) for key in call.skips_by}
    skipped = []
    for n in range(rows * call.samples_per_row):
        values, *baseline = (columns[key].get(n // each) for key, each in shares.items())
        # A filter leaves gaps. NaN equals nothing, so an invalid reward is left to the loss.
        if values is not None and (values == (baseline[0] if baseline else 0)).all():
            skipped.append(n)
    return skipped


def skipped_loss(loss_head: LossHead, samples: Sequence[int]) -> Tensor:
    """The sum and the count of their loss, on the host. Their metrics go to `loss_head.results`.

    The anchor's log-probs, or else the sampler's, stand in for the model's. Minus a sampled
    token's log-prob is an unbiased estimate of the entropy.
    """
    call, batch = loss_head.samples.call, loss_head.samples.batch(samples)
    assert call.correction and loss_head.fn and loss_head.decoupled
    known = batch[call.correction.anchor or call.correction.sampler]
    logprobs, entropy = known.clone().requires_grad_(), (-known).requires_grad_()
    output = Output(logprobs=logprobs, entropy=entropy)
    returned = loss_head.decoupled(loss_head.fn, samples, batch, output, stand_in=True)
    loss_head.results.add(samples, loss_head.samples.lengths(samples), returned)
    loss = loss_head.loss_in(returned)
    with algorithm_backward():
        loss.total.backward()
    if any(each.grad is not None and each.grad.nan_to_num().any() for each in (logprobs, entropy)):
        raise InputError(
            f"{call.fn}() has a gradient for a sample that algorithm.zero_advantage says has none. "
            "List the option that causes it under `unless`, or set "
            "train.skip_zero_advantages=false."
        )
    return torch.stack([loss.total.detach().double(), loss.count.double()])
