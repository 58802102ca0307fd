"""One tp rank's part of vocabulary-parallel cross-entropy: softmax statistics and gradient."""

import torch
from torch import Tensor


class Softmax:
    """A softmax in place, on fp32 [tokens, vocab / tp]. A target's column may be another rank's."""

    def __init__(self, logits: Tensor, columns: Tensor, temperature: float) -> None:
        self._logits = logits if temperature == 1 else logits.div_(temperature)
        self._columns = columns.clamp(0, logits.shape[1] - 1)[:, None]
        self._held = self._columns[:, 0] == columns
        # What has been subtracted from the logits, in place.
        self._shift: Tensor | float = 0.0

    def statistics(self, *, entropy: bool, keep: bool) -> Tensor:
        """Softmax statistics, [4, tokens]: max logit, sum of exp, sum of exp × shifted logit
        (if `entropy`), and the target's logit or 0. `keep` allows a call of `gradient` afterwards.
        """
        logits = self._logits
        target = logits.gather(1, self._columns)[:, 0] * self._held
        self._shift = row_max = logits.amax(1)
        logits -= row_max[:, None]
        exp = logits.exp() if entropy or keep else logits.exp_()
        sum_exp = exp.sum(1)
        sum_exp_x = exp.mul_(logits).sum(1) if entropy else torch.zeros_like(sum_exp)
        return torch.stack([row_max, sum_exp, sum_exp_x, target])

    def gradient(
        self,
        lse: Tensor,
        entropies: Tensor,
        grad_logprob: Tensor,
        grad_entropy: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """The scaled logits' gradient. The inputs are [tokens]; `lse` is the whole vocabulary's."""
        log_p = self._logits.sub_((lse - self._shift)[:, None])
        if grad_entropy is None:
            grad = log_p.exp_().mul_(-grad_logprob[:, None])
        else:
            p = log_p.exp()
            log_p.add_(entropies[:, None]).mul_(-grad_entropy[:, None])
            grad = log_p.sub_(grad_logprob[:, None]).mul_(p)
            del p  # Before the cast, so that the peak stays the forward pass's, as it is planned.
        return grad.scatter_add_(1, self._columns, (grad_logprob * self._held)[:, None]).to(dtype)


logprobs = Softmax
