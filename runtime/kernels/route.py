"""A router's choice of experts for each token, and their weights."""

import torch
from torch import Tensor


def route(
    logits: Tensor, top_k: int, renormalise: bool, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From [tokens, experts] to fp32 weights and int32 experts, both [tokens, top_k].

    The likeliest expert comes first, and of equals the lowest. Routing replay takes the `given`
    experts instead, except for a token whose first is negative. A token's experts must differ.
    """
    logits = logits.float()
    experts = logits.detach().argsort(dim=1, descending=True, stable=True)[:, :top_k]
    experts = torch.where(given[:, :1] < 0, experts, given) if given is not None else experts
    experts = experts.contiguous()
    # A softmax of the chosen alone cannot divide 0 by 0, however unlikely the given experts are.
    if renormalise:
        return logits.gather(1, experts).softmax(1), experts.int()
    return logits.softmax(1).gather(1, experts), experts.int()
