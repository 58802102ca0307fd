"""Top-k and top-p over logits that tp splits. All parts agree on a threshold."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.network import Group

# Depth below the largest logit, in fixed point: two digits of this many bits span _DEEPEST.
_DIGIT_BITS = 12
_DEEPEST = 32.0


def keep_top_k(logits: Tensor, k: int, tp: Group) -> Tensor:
    best = logits.topk(min(k, logits.shape[1])).values
    best = F.pad(best, (0, k - best.shape[1]), value=-torch.inf)
    threshold = tp.all_gather(best).transpose(0, 1).flatten(1).topk(k).values[:, -1:]
    return logits.masked_fill(logits < threshold, -torch.inf)


def keep_top_p(logits: Tensor, p: float, tp: Group) -> Tensor:
    """Finds the threshold digit by digit from histograms. Integer sums ignore their order."""
    bins = 1 << _DIGIT_BITS
    depth = tp.all_gather(logits.amax(1, keepdim=True)).amax(0) - logits
    mass = ((-depth).exp() * 2.0**40).long()
    level = (depth * (bins * bins / _DEEPEST)).clamp(max=bins * bins - 1).long()

    def running_sum(digits: Tensor, weights: Tensor) -> Tensor:
        histogram = weights.new_zeros(len(weights), bins).scatter_add_(1, digits, weights)
        return tp.all_reduce(histogram).cumsum(1)

    coarse = level >> _DIGIT_BITS
    sums = running_sum(coarse, mass)
    needed = (sums[:, -1:].double() * p).ceil().long()
    high = (sums < needed).sum(1, keepdim=True)
    above = F.pad(sums, (1, 0)).gather(1, high)
    sums = above + running_sum(level & (bins - 1), mass * (coarse == high))
    low = (sums < needed).sum(1, keepdim=True)
    return logits.masked_fill(level > (high << _DIGIT_BITS) + low, -torch.inf)
