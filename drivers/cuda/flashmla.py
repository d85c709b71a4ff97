"""FlashMLA's attention over chosen entries, on Hopper: decode on records, prefill on bfloat16.

The library takes one list of places in all the keys for each token, and knows no sequences.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Record, Rows, Scratch, Setup, SparseCall, starts

from . import flashmla_library
from .flashmla_library import VALUE_DIM, Operands
from .library import (
    MOST_OFFSET,
    LibraryKernel,
    capability,
    most_rows,
    most_tokens,
    readable,
    unreadable_cache,
)

HEADS, HEAD_DIMS = (64, 128), (576, 512)
RECORD = Record(512, 128, 64, torch.float8_e4m3fn, torch.bfloat16)
PLACES = 128  # a token's list is a multiple of this long
MOST_TOP_K = 8192
MOST_DECODED = 4096  # tokens, for each of which the library allocates 2 KiB a head
LEAST_UNPACKED, MOST_UNPACKED = 1 << 17, 1 << 19  # entries at a time
TILE = 16  # of those, by one program
LEAST_READS = 3  # of an entry, on average, that repay unpacking it
MOST_DIRECT = 1024  # tokens of long rows that the decode kernel takes instead


class Launch(NamedTuple):
    tokens: range
    rows: range = range(0)  # that are unpacked for it
    tiles: int = 0  # the room that those take


class Plan(NamedTuple):
    table: tuple[Tensor, int, int]
    launches: list[Launch]
    firsts: Tensor | None = None  # by row: the place of its first entry, once it is unpacked


class Keys(NamedTuple):
    """What the library reads, in which page p's entry i is at p·page_step + i·row_step."""

    tensor: Tensor
    page_step: int
    row_step: int


class _FlashMla(LibraryKernel[hal.SparseAttention]):
    specs = (hal.SparseAttention,)
    host_lengths = False
    capturable = True

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        spec = setup.spec
        if capability(setup) != 90:
            return f"hal uses it on sm_90, not sm_{capability(setup)}"
        if setup.dtype != torch.bfloat16:
            return f"it takes bfloat16, not {setup.dtype}"
        if not (spec.shared_kv and spec.head_dim in HEAD_DIMS and spec.out_dim == VALUE_DIM):
            return f"it takes shared_kv, with keys of {HEAD_DIMS} and values of {VALUE_DIM}"
        if spec.heads not in HEADS:
            return f"it takes {HEADS} heads, not {spec.heads}"
        if not 0 < (spec.top_k or 0) <= MOST_TOP_K:
            return f"it takes a top_k of up to {MOST_TOP_K}, not {spec.top_k}"
        return None

    @classmethod
    def _unusable(cls) -> str | None:
        return found if isinstance(found := flashmla_library.load(), str) else None

    def __init__(self, setup: Setup[hal.SparseAttention], unpacked: int = 0) -> None:
        """`unpacked` is how many entries it keeps room for."""
        from .flashmla_triton import AroundFlashMla  # loads Triton, which listing drivers must not

        super().__init__(setup)
        operators, top_k, tokens = flashmla_library.load(), self.spec.top_k, most_tokens(setup)
        assert top_k and not isinstance(operators, str)
        self._operators, width = operators, top_k + -top_k % PLACES
        self._around = AroundFlashMla(setup, width, TILE if unpacked else 0)
        self._scratch = Scratch(
            locations=((tokens, 1, width), torch.int32),
            lengths=((tokens,), torch.int32),
            outcomes=((tokens,), torch.int32),
            keys=((unpacked, 1, self.spec.head_dim), torch.bfloat16),
        )
        self.workspace = self._scratch.bytes

    def decline_caches(self, caches: Sequence[Cache]) -> str | None:
        return next(filter(None, map(self._unreadable, caches)), None)

    def _unreadable(self, cache: Cache) -> str | None:
        return unreadable_cache(cache)

    def bind(self, caches: Sequence[Cache]) -> None:
        self._bound = {id(cache): self._keys(cache["k"]) for cache in caches}

    def plan(self, rows: Rows) -> Plan:
        return Plan(rows.table, [Launch(range(min(rows.tokens, rows.count * rows.max_new)))])

    def run(self, plan: Plan, call: SparseCall, cache: Cache, workspace: Tensor) -> None:
        assert call.indices is not None
        scratch, (keys, *steps) = self._scratch.views(workspace), self._bound[id(cache)]
        located = scratch["locations"], scratch["lengths"], scratch["outcomes"]
        tokens = plan.launches[-1].tokens.stop
        self._around.locate(tokens, call.indices, located, plan.table, plan.firsts, steps)
        q = readable(call.q, tokens)
        sinks = None if call.sinks is None else call.sinks.float().contiguous()
        for launch in plan.launches:
            if plan.firsts is not None:
                keys = scratch["keys"]
                self._around.unpack(launch.tiles, cache, keys, plan.table, plan.firsts, launch.rows)
            some = slice(launch.tokens.start, launch.tokens.stop)
            out = call.out[some]
            direct = len(out) == len(launch.tokens) and out.is_contiguous()
            given = Operands(
                q=q[some],
                keys=keys,
                locations=scratch["locations"][some],
                lengths=scratch["lengths"][some],
                scale=self.spec.softmax_scale,
                sinks=sinks,
                out=out if direct else None,
            )
            self._around.finish(call, some.start, *self._attend(given), scratch["outcomes"])

    @abstractmethod
    def _keys(self, part: Tensor) -> Keys: ...

    @abstractmethod
    def _attend(self, given: Operands) -> tuple[Tensor, Tensor]:
        """The library's output and LSE."""


class FlashMlaDecode(_FlashMla):
    name = "flashmla-decode"
    roles = ("short",)

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        if reason := super()._unserved(setup):
            return reason
        if setup.spec.record(setup.dtype) != RECORD:
            return f"it decodes only on {RECORD}"
        if (tokens := most_tokens(setup)) > MOST_DECODED:
            return f"a step may decode {tokens} tokens, and the most is {MOST_DECODED}"
        return None

    def __init__(self, setup: Setup[hal.SparseAttention]) -> None:
        super().__init__(setup)
        self._schedules: dict[tuple[int, int], Any] = {}  # by a lane's scratch, and tokens

    def _unreadable(self, cache: Cache) -> str | None:
        pages, entries = cache["k"].shape[:2]
        if entries > 1 and cache["k"].stride(1) != RECORD.bytes:
            return f"a page's records are {cache['k'].stride(1)} bytes apart, not {RECORD.bytes}"
        if pages * entries > MOST_OFFSET:
            return f"the cache has {pages * entries} entries, and the most is {MOST_OFFSET}"
        return super()._unreadable(cache)

    def _keys(self, part: Tensor) -> Keys:
        strides = part.stride(0), RECORD.bytes, RECORD.bytes, 1
        return Keys(part.as_strided(part.shape, strides), part.shape[1], 1)

    def _attend(self, given: Operands) -> tuple[Tensor, Tensor]:
        key = given.locations.data_ptr(), len(given.q)
        known = self._schedules.get(key)
        found, lse, schedule = self._operators.decode(given, known)
        if known is None and not self.setup.driver.capturing():  # a graph makes its own, later
            self._schedules[key] = schedule
        return found, lse


class FlashMlaPrefill(_FlashMla):
    """An 8-bit cache is first unpacked, for as many rows at a time as there is room for. Few
    tokens on long contexts go to the decode kernel instead, if that takes the cache."""

    name = "flashmla-prefill"
    roles = ("long",)

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        entries = setup.limits.context // setup.spec.ratio
        if setup.spec.cache_dtype is not None and entries > MOST_UNPACKED:
            return f"a sequence may have {entries} entries, and it unpacks at most {MOST_UNPACKED}"
        return super()._unserved(setup)

    def __init__(self, setup: Setup[hal.SparseAttention]) -> None:
        self._room = 0
        if setup.spec.cache_dtype is not None:
            longest = int(_room_for(setup.limits.context // setup.spec.ratio))
            self._room = min(most_rows(setup) * longest, max(longest, LEAST_UNPACKED))
            self.capturable, self.metadata = False, most_rows(setup) + 4
        super().__init__(setup, self._room)
        self._decode: FlashMlaDecode | None = None
        if self._room and not FlashMlaDecode.decline(replace(setup, role="short")):
            self._decode = FlashMlaDecode(setup)

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        self._direct = None
        if self._decode and not self._decode.decline_caches(caches):
            self._direct = self._decode
            self._direct.bind(caches)

    def _unreadable(self, cache: Cache) -> str | None:
        if reason := super()._unreadable(cache):
            return reason
        if not self._room and (places := len(self._keys(cache["k"]).tensor)) > MOST_OFFSET:
            return f"its strides need {places} places for keys, and the most is {MOST_OFFSET}"
        return None

    def _keys(self, part: Tensor) -> Keys:
        """The library knows one stride. So its keys overlap, and only some of them are real."""
        pages, entries, _, width = part.shape
        stride = math.gcd(part.stride(0), part.stride(1))
        page_step, row_step = part.stride(0) // stride, part.stride(1) // stride
        places = (pages - 1) * page_step + (entries - 1) * row_step + 1
        return Keys(part.as_strided((places, 1, width), (stride, width, 1)), page_step, row_step)

    def plan(self, rows: Rows) -> Plan:
        if not self._room:
            return super().plan(rows)
        lengths = rows.past + rows.new
        if self.setup.device_lengths:
            lengths = np.full_like(lengths, self.setup.limits.context)
        needed, ends = _room_for(lengths // self.spec.ratio), rows.new.cumsum()
        count = int(rows.new.sum())
        repaid = count * (self.spec.top_k or 0) >= LEAST_READS * needed.sum()
        if self._direct and not repaid and count <= MOST_DIRECT:
            return Plan(rows.table, [Launch(range(count))])
        firsts, launches, low = starts(needed), [], 0
        while low < len(needed):
            firsts[low:] -= firsts[low]
            high = low + int(np.searchsorted(firsts[low:] + needed[low:], self._room, "right"))
            tokens = range(int(ends[low] - rows.new[low]), int(ends[high - 1]))
            launches.append(Launch(tokens, range(low, high), int(needed[low:high].sum()) // TILE))
            low = high
        return Plan(rows.table, launches, rows.upload(firsts))

    def run(self, plan: Plan, call: SparseCall, cache: Cache, workspace: Tensor) -> None:
        if self._direct and plan.firsts is None:
            self._direct.run(plan, call, cache, workspace)
        elif plan.launches:  # a bucket may have only padding
            super().run(plan, call, cache, workspace)

    def _attend(self, given: Operands) -> tuple[Tensor, Tensor]:
        return self._operators.prefill(given)


def _room_for(entries: Any) -> Any:
    """Whole tiles of the kernel that unpacks them, and at least one."""
    return np.maximum(entries + -entries % TILE, TILE)
