"""Context parallelism: which of a sequence's tokens one rank holds."""

from dataclasses import dataclass
from typing import Any

from hal.errors import HalError, require_int, use_python_numbers

MOST_RANKS = 4096


@dataclass(frozen=True)
class Shard:
    """Token t belongs to rank `t // interleave % ranks`, which stores its tokens in their order.

    So an entry of a page table covers `ranks` pages' worth of tokens, and one table can serve all
    ranks. The methods take numbers, arrays and tensors.
    """

    rank: int
    ranks: int
    interleave: int = 1

    def __post_init__(self) -> None:
        use_python_numbers(self)

    def owns(self, position: Any) -> Any:
        """Whether this rank holds the token at that position."""
        return position // self.interleave % self.ranks == self.rank

    def held(self, tokens: Any) -> Any:
        """How many of a sequence's first `tokens` this rank holds. For the position of one of its
        own, that is where it stores it."""
        size, turn = self.interleave, self.interleave * self.ranks
        begun = tokens % turn - self.rank * size  # of its tokens in the unfinished round
        begun = min(max(begun, 0), size) if isinstance(begun, int) else begun.clip(0, size)
        return tokens // turn * size + begun


def check_shard(shard: object) -> None:
    if shard is None:
        return
    if not isinstance(shard, Shard):
        raise HalError(f"shard must be a hal.Shard or None, not {shard!r:.80}")
    require_int("shard.ranks", shard.ranks, most=MOST_RANKS)
    require_int("shard.rank", shard.rank, 0, shard.ranks - 1)
    require_int("shard.interleave", shard.interleave)


def shard_of(spec: object) -> Shard | None:
    shard = getattr(spec, "shard", None)
    return shard if isinstance(shard, Shard) else None
