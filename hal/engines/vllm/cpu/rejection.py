"""vLLM's Triton kernels for accepting drafts, in plain torch. Arguments come in their order.

`ends` is the running total of drafts over the rows. A row of `out` gets the accepted drafts and
one more token, and keeps -1 after them.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _counts(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _emit(
    out: Tensor, rows: Tensor, ends: Tensor, drafts: Tensor, accepted: Tensor, *instead: Tensor
) -> None:
    """`instead` is the token to follow a rejected draft, and the one to follow a row's last."""
    corrected, bonus = instead
    for row in rows.nonzero().flatten().tolist():
        first, end = int(ends[row - 1]) if row else 0, int(ends[row])
        count = int(accepted[first:end].cumprod(0).sum())
        out[row, :count] = drafts[first : first + count]
        out[row, count] = corrected[first + count] if first + count < end else bonus[row]


def _accept_greedy(
    out: Tensor,
    ends: Tensor,
    drafts: Tensor,
    best: Tensor,
    bonus: Tensor,
    greedy: Tensor | None,
    *for_synthetic_rates: object,  # refused
) -> None:
    rows = torch.ones_like(ends) if greedy is None else greedy
    _emit(out, rows, ends, drafts, drafts == best, best, bonus)


def _accept_random(
    out: Tensor,
    ends: Tensor,
    drafts: Tensor,
    proposed: Tensor | None,
    target: Tensor,
    bonus: Tensor,
    recovered: Tensor,
    uniform: Tensor,
    greedy: Tensor,
    *sizes: object,
) -> None:
    at = torch.arange(len(drafts)), drafts.clamp(min=0)
    ratio = target[at] if proposed is None else (target[at] / proposed[at]).nan_to_num(-1, -1)
    _emit(out, ~greedy, ends, drafts, (drafts >= 0) & (ratio >= uniform), recovered, bonus)


def _recover(
    out: Tensor,
    ends: Tensor,
    drafts: Tensor,
    proposed: Tensor | None,
    target: Tensor,
    noise: Tensor,
    *sizes: object,
) -> None:
    """Sample each draft's replacement from what the target has left over the proposal."""
    if proposed is None:
        proposed = (torch.arange(target.shape[1]) == drafts[:, None]).float()
    scores = (target - proposed).clamp(min=0) * noise.repeat_interleave(_counts(ends), 0)
    out.copy_(scores.argmax(1))


def _spread(out: Tensor, values: Tensor, ends: Tensor, old: int, new: int, *sizes: int) -> None:
    out.copy_(torch.where(values == old, new, values).repeat_interleave(_counts(ends)))


KERNELS: dict[str, Callable[..., None]] = {
    "vllm.v1.sample.rejection_sampler.rejection_greedy_sample_kernel": _accept_greedy,
    "vllm.v1.sample.rejection_sampler.rejection_random_sample_kernel": _accept_random,
    "vllm.v1.sample.rejection_sampler.sample_recovered_tokens_kernel": _recover,
    "vllm.v1.sample.rejection_sampler.expand_kernel": _spread,
}
