"""FlashAttention-3, on Hopper. It schedules on the device, so it takes lengths that stay there."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import AbsorbedCall, Array, AttentionCall, Cache, Column, Rows, Setup

from ..machine import machine_of
from . import fa3_operator
from .library import LibraryKernel, PerPlan, capability, most_new, most_rows, readable
from .paged import PagedKernel, cache_unserved, latent_unserved
from .ragged import RaggedKernel, bounds

S = TypeVar("S", bound=hal.Attention | hal.RaggedAttention | hal.LatentAttention)
P = TypeVar("P", bound=hal.Attention | hal.LatentAttention)

MOST_SPLITS = 128  # that the operator chooses by itself
PARTIAL_BYTES = 256 << 20  # what it may allocate for the results of splits


def _sizes_unserved(spec: hal.Attention | hal.RaggedAttention) -> str | None:
    key, value = spec.head_dim, spec.out_dim
    if key % 8 or value % 8 or key > 256:
        return f"its head sizes are multiples of 8 up to 256, not {key, value}"
    if key != value and not (128 < key <= 192 and 96 < value <= 128):
        return f"it has separate (key, value) head sizes only near (192, 128), not {key, value}"
    return None


class _Fa3(LibraryKernel[S]):
    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        if capability(setup) != 90:
            return f"it is for sm_90, not sm_{capability(setup)}"
        if isinstance(setup.spec, hal.LatentAttention):
            return latent_unserved(setup)
        paged = isinstance(setup.spec, hal.Attention)
        return _sizes_unserved(setup.spec) or (cache_unserved(setup) if paged else None)

    @classmethod
    def _unusable(cls) -> str | None:
        return found if isinstance(found := fa3_operator.load(), str) else None

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        forward = fa3_operator.load()
        assert not isinstance(forward, str)
        self._forward = forward

    def _arguments(self, tokens: int, longest: int, causal: bool) -> dict[str, Any]:
        """Those of any call. The operator takes `num_splits` as a bound, and 0 as its own."""
        spec: Any = self.spec
        latent = isinstance(spec, hal.LatentAttention)
        kv_heads, width = (1, spec.latent_dim) if latent else (spec.kv_heads, spec.out_dim)
        affordable = max(PARTIAL_BYTES // (4 * tokens * spec.heads * width), 1)
        splits = 0
        if affordable < min(MOST_SPLITS, machine_of(self.setup.driver).processors // kv_heads):
            splits = 1 if self.setup.role == "long" else affordable
        return {
            "max_seqlen_q": longest,
            "softmax_scale": spec.softmax_scale,
            "is_causal": causal,
            "num_splits": splits,
        }


class Fa3Ragged(_Fa3[hal.RaggedAttention], RaggedKernel):
    name = "fa3-ragged"

    def _schedule(self, rows: Rows, queries: Array, keys: Array) -> dict[str, Any]:
        by_query, by_key = rows.upload(np.stack([bounds(queries), bounds(keys)]))
        common = self._arguments(int(queries.sum()), int(queries.max()), self.spec.causal)
        lengths = {"cu_seqlens_q": by_query, "cu_seqlens_k": by_key}
        return common | lengths | {"max_seqlen_k": int(keys.max())}

    def _attend(
        self, schedule: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None,
        workspace: Tensor,
    ) -> None:  # fmt: skip
        found = self._forward(schedule | {"q": q, "k": k, "v": v, "out": out})
        if lse is not None:
            lse.copy_(found)


@dataclass
class _Tables:
    """What the device derives for the operator, from the step's table of rows."""

    rows: tuple[Tensor, int, int]
    keys: Tensor  # of each row, from the start of its first page in `page_table`
    skipped: Tensor  # of those, the ones behind the window
    width: int  # of `page_table`
    filled: int  # of its columns
    arguments: dict[str, Any] = field(default_factory=dict)


class _Paged(_Fa3[P], PagedKernel[P]):
    """It always passes `leftpad_k`, with which the operator loads exactly the keys from there to a
    row's length. Without, it may load whole tiles, and with them NaN from a page's tail."""

    host_lengths = False
    writes_padding = False

    def __init__(self, setup: Setup[P]) -> None:
        super().__init__(setup)
        self._window: int | None = getattr(self.spec, "window", None)
        self._tables: PerPlan[Tensor] = PerPlan()
        self._columns = torch.arange(self._width(most_new(setup)), device=self.device)
        self.metadata += 3 * most_rows(setup) + 4

    def _width(self, new: int, length: int | None = None) -> int:
        """Pages that a row reaches at most."""
        size = self.setup.page_size
        pages = -(-(self.setup.limits.context if length is None else length) // size)
        return min(pages, -(-(self._window - 1 + new) // size) + 1) if self._window else pages

    def _schedule(self, rows: Rows) -> dict[str, Any]:
        count, longest = rows.count, rows.max_new
        length = None if self.setup.device_lengths else int((rows.past + rows.new).max(initial=0))
        filled = self._width(longest, length)
        width = self._width(longest) if rows.bucket else filled
        ends = bounds(np.pad(rows.new, (0, count - len(rows.new))))
        ints = rows.upload(np.pad(ends, (0, 2 * count)))
        by_query, keys, skipped = ints.split([count + 1, count, count])
        arguments = self._arguments(rows.tokens, longest, causal=True) | {
            "cu_seqlens_q": by_query,
            "seqused_k": keys,
            "leftpad_k": skipped,
            "max_seqlen_k": width * self.setup.page_size,
            "softcap": float(getattr(self.spec, "soft_cap", None) or 0),
        }
        if self._window:
            arguments |= {"window_size_left": self._window - 1, "window_size_right": 0}
        tables = _Tables(rows.table, keys, skipped, width, filled, arguments)
        size = most_rows(self.setup) * len(self._columns)
        make = partial(torch.empty, size, dtype=torch.int32, device=self.device)
        self._tables.fill(rows, None, make, partial(self._derive, tables))
        return arguments

    def _derive(self, tables: _Tables, memory: Tensor) -> None:
        buffer, at, count = tables.rows
        rows = buffer[at : at + count * len(Column)].view(count, -1)
        past, first = rows[:, Column.PAST], rows[:, Column.KEYS]
        torch.add(past, rows[:, Column.NEW], out=tables.keys)
        if self._window:  # pages behind the window are not the row's, so its table starts later
            size = self.setup.page_size
            behind = (past - (self._window - 1)).clamp_(min=0)
            torch.remainder(behind, size, out=tables.skipped)
            tables.keys.sub_(behind).add_(tables.skipped)
            first = first + behind // size
        # Entries past a row's end are other rows', or nothing: the operator never reads them.
        places = (first[:, None] + self._columns[: tables.filled]).clamp_(max=len(buffer) - 1)
        table = memory[: count * tables.width].view(count, tables.width)
        table[:, : tables.filled] = buffer[places]
        tables.arguments["page_table"] = table


class _Attention(_Paged[hal.Attention]):
    specs = (hal.Attention,)

    def _attend(
        self, schedule: Any, call: AttentionCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor:  # fmt: skip
        q = readable(call.q, len(out))
        return self._forward(schedule | {"q": q, "k": cache["k"], "v": cache["v"], "out": out})


class Fa3Prefill(_Attention):
    name = "fa3-prefill"
    roles = ("long",)


class Fa3Decode(_Attention):
    name = "fa3-decode"
    roles = ("short",)


class Fa3Absorbed(_Paged[hal.LatentAttention]):
    """The operator adds q_v·v to the scores: its k is the rotary key, and its v the latent."""

    name = "fa3-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    def _attend(
        self, schedule: Any, call: AbsorbedCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor:  # fmt: skip
        q, q_v = readable(call.q_rope, len(out)), readable(call.q_latent, len(out))
        k, v = cache["rope"][:, :, None], cache["latent"][:, :, None]
        return self._forward(schedule | {"q": q, "q_v": q_v, "k": k, "v": v, "out": out})
