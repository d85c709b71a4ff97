"""The exchanges of context parallelism, on torch.distributed; docs/context-parallelism.md."""

import torch
import torch.distributed as dist
from torch import Tensor

from hal.errors import HalError, require_multiple
from hal.ops.base import FLOATS
from hal.ops.shard import Shard
from hal.runtime import Runtime

__all__ = ["Ranks"]


class Ranks:
    """The processes that share a cache: those of `group`, by default all.

    Every one of them must make the same calls, with tensors of the same shapes.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, *, interleave: int = 1) -> None:
        if dist.get_rank(group) < 0:
            raise HalError("this process is not in the group")
        self._group, self._count = group, dist.get_world_size(group)
        self.shard = Shard(dist.get_rank(group), self._count, interleave)
        """For the specs of this process."""

    def gather_heads(self, x: Tensor) -> Tensor:
        """Each rank's [T, H, D] -> [T, ranks * H, D], in the order of the ranks."""
        return torch.cat(self._gather(x), 1)

    def merge(self, runtime: Runtime, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Each rank's part, [T, H, D] and [T, H] -> the layer's (out, lse), the same on all."""
        return _merged(runtime, self._gather(_packed(out, lse)))

    def merge_heads(self, runtime: Runtime, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The same for this rank's H / ranks heads alone: the reverse of `gather_heads`."""
        packed = _packed(out, lse)
        require_multiple("the number of heads", out.shape[1], "the ranks", self._count)
        sent = torch.stack(packed.chunk(self._count, 1))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        return _merged(runtime, list(received))

    def _gather(self, x: Tensor) -> list[Tensor]:
        every = list(x.new_empty(self._count, *x.shape))
        dist.all_gather(every, x.contiguous(), self._group)
        return every


def _packed(out: Tensor, lse: Tensor) -> Tensor:
    """Each head's output and then the bits of its LSE, so that one exchange carries both."""
    shaped = out.dim() == 3 and lse.shape == out.shape[:2]
    if not (shaped and out.dtype in FLOATS and lse.dtype == torch.float32):
        raise HalError(
            f"a part is a float out [T, H, D] and a float32 lse [T, H], not {out.dtype} "
            f"{list(out.shape)} and {lse.dtype} {list(lse.shape)}"
        )
    return torch.cat([out, lse[..., None].view(out.dtype)], -1)


def _unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    cells = 4 // packed.element_size()
    bits = packed[..., -cells:].clone(memory_format=torch.contiguous_format)
    return packed[..., :-cells], bits.view(torch.float32)[..., 0]


def _merged(runtime: Runtime, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """In float32 and in the order of the ranks, so that every rank rounds alike."""
    (out, lse), *others = map(_unpacked, parts)
    total = out.float()
    for other in others:
        total, lse = runtime.merge(total, lse, *other)
    return total.to(out.dtype), lse
