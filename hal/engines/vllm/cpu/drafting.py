"""vLLM's Triton kernels that feed a draft model, in plain torch. Arguments come in their order."""

from collections.abc import Callable

import torch
from torch import Tensor


def _advance(
    positions: Tensor,
    table: Tensor,
    stride: int,
    lengths: Tensor,
    next_positions: Tensor,
    *for_locations: object,  # hal finds a token's place from its row's length
) -> None:
    """vLLM drafts only while every row has room, so no position passes the context."""
    next_positions.copy_(positions + 1)
    lengths += 1


def _find_last_accepted(
    ends: Tensor, kept: Tensor, starts: Tensor, last: Tensor, rejected: Tensor, rows: int
) -> None:
    drafts = ends.diff(prepend=ends.new_zeros(1))
    rejected.copy_(torch.where(drafts > 0, drafts + 1 - kept, 0))
    last.copy_(starts[1 : rows + 1] - 1 - rejected)


def _pick_next_tokens(
    sampled: Tensor,
    discarded: Tensor,
    backup: Tensor,
    out: Tensor,
    kept: Tensor,
    vocabulary: int,
    *sizes: int,
) -> None:
    rows = len(sampled)
    kept.copy_(((sampled >= 0) & (sampled < vocabulary) & ~discarded[:rows, None]).sum(1))
    newest = sampled[torch.arange(rows), (kept - 1).clamp(min=0)]
    out.copy_(torch.where(kept > 0, newest, backup[:rows]))


def _append_next_tokens(
    tokens: Tensor,
    positions: Tensor,
    following: Tensor,
    out_tokens: Tensor,
    out_positions: Tensor,
    rejected: Tensor,
    masked: Tensor,
    to_sample: Tensor,
    hidden_places: Tensor,  # for parallel drafting, which is refused
    starts: Tensor,
    last_accepted: Tensor,
    padding: int,
    *sizes: int,
) -> None:
    """Each row grows by one: its accepted tokens, the one that follows them, and padding."""
    for row, last in enumerate(last_accepted.tolist()):
        first, end = starts[row : row + 2].tolist()
        begin, at, stop = first + row, last + row + 1, end + row + 1
        out_tokens[begin:at], out_tokens[at] = tokens[first : last + 1], following[row]
        out_positions[begin : at + 1] = positions[first] + torch.arange(at + 1 - begin)
        out_tokens[at + 1 : stop], out_positions[at + 1 : stop] = padding, 0
        rejected[begin:stop], masked[begin:stop] = torch.arange(begin, stop) > at, False
        to_sample[row] = at


KERNELS: dict[str, Callable[..., None]] = {
    "vllm.v1.spec_decode.utils.eagle_step_slot_mapping_metadata_kernel": _advance,
    "vllm.v1.spec_decode.utils.eagle_prepare_inputs_padded_kernel": _find_last_accepted,
    "vllm.v1.spec_decode.utils.eagle_prepare_next_token_padded_kernel": _pick_next_tokens,
    "vllm.v1.spec_decode.utils.copy_and_expand_eagle_inputs_kernel": _append_next_tokens,
}
