"""How much memory an engine's pool gets."""

from dataclasses import dataclass

import hal
from hal.engines.transformers.runner import CACHE_SHARE, free_memory

# Beyond twice what a call needs, there is room for a chat of this length and a few saved states.
_SPARE_TOKENS = 4096
_SPARE_SLOTS = 3


@dataclass(frozen=True)
class Budget:
    """At most one of the two is given. With neither, the pool is sized to the call."""

    memory: int | str | None
    cache_tokens: int | None

    def wanted(self, runtime: hal.Runtime, lengths: list[int]) -> int:
        """The bytes in which the longest sequences all run together, up to `cache_tokens`."""
        longest = sorted(lengths, reverse=True)[: runtime.limits.rows]
        together = hal.Pool.memory_for(runtime, longest)
        if self.cache_tokens is None:
            return together
        # A sequence of no tokens still has its state.
        shares, left = [], self.cache_tokens
        for length in longest:
            shares.append(min(length, left))
            left -= shares[-1]
        if hal.Pool.memory_for(runtime, shares[:1]) < hal.Pool.memory_for(runtime, longest[:1]):
            raise hal.HalError(
                f"cache_tokens is {self.cache_tokens}, and the longest sequence has {longest[0]}"
            )
        return min(together, hal.Pool.memory_for(runtime, shares))

    def granted(self, runtime: hal.Runtime, lengths: list[int]) -> int | str:
        """What a new pool gets."""
        if self.memory is not None:
            return self.memory
        memory = self.wanted(runtime, lengths)
        if self.cache_tokens is None:
            spare = [min(_SPARE_TOKENS, runtime.limits.context)] + [1] * _SPARE_SLOTS
            memory = 2 * memory + hal.Pool.memory_for(runtime, spare)
        memory = min(memory, int(free_memory(runtime.driver) * CACHE_SHARE))
        require_room(runtime, memory, max(lengths))
        return memory


def require_room(runtime: hal.Runtime, memory: int, length: int) -> None:
    if (least := hal.Pool.memory_for(runtime, [length])) > memory:
        raise hal.HalError(
            f"a sequence of {length} tokens needs {least / 2**20:,.1f} MiB of cache, and "
            f"{runtime.driver.device} has {memory / 2**20:,.1f} MiB for it; shorten the prompt "
            "or generate fewer tokens"
        )
