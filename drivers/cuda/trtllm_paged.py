"""TRT-LLM's attention over pages, and over MLA's latent, on compute capability 10.x.

It has no planner: it takes a dense page table and lengths on the device. It loads whole tiles of
keys and masks by multiplying, so all that a tile covers must be finite. A row's last page therefore
has its tail cleared, and fills the rest of the row's table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import AbsorbedCall, AttentionCall, Cache, Column, Rows, Setup, spans

from ..machine import machine_of
from . import flashinfer_library as flashinfer
from .joined import rejoined
from .library import PerPlan, most_rows, readable, sizes_unserved
from .paged import LATENT_SIZES, PagedKernel, cache_unserved
from .ragged import bounds
from .trtllm import architecture_unserved, launch_groups, lse_bytes, most_tiles, tiles

S = TypeVar("S", bound=hal.Attention | hal.LatentAttention)

HEAD_SIZES = (64, 64), (128, 128), (256, 256)
PAGE_SIZES, LATENT_PAGE_SIZES = (16, 32, 64), (32, 64)
KEY_TILE = 128
SPLIT_TILE = 128  # the most (query, head) pairs for which a processor keeps a partial result
MOST_ROWS = 65535  # a grid's last axis
BACKEND = "trtllm-gen"  # "auto" may time several backends, or load another in mid-run


@dataclass
class _Schedule:
    tails: Any
    counters: Tensor
    longest: int  # of the rows' queries
    most_keys: int
    keys: Tensor  # of each row, and 0 for padding
    queries: Any  # as the kernel's `_plan_queries` gives them
    table: Tensor = field(init=False)  # [rows, pages], once the step's tables are on the device


def _pages_unserved(page_size: int, served: tuple[int, ...]) -> str | None:
    return None if page_size in served else f"its page sizes are {served}, not {page_size}"


def latent_unserved(spec: hal.LatentAttention, dtype: torch.dtype, page_size: int) -> str | None:
    if (sizes := (spec.latent_dim, spec.rope_dim)) != LATENT_SIZES:
        return f"its (latent, rope) sizes are {LATENT_SIZES}, not {sizes}"
    for given in dtype, spec.cache_dtype or dtype:
        if given != torch.bfloat16:
            return f"its MLA takes bfloat16, not {given}"
    if spec.heads > 64 and spec.heads != 128:
        return f"it takes up to 64 heads, or 128, not {spec.heads}"
    return _pages_unserved(page_size, LATENT_PAGE_SIZES)


class _Paged(PagedKernel[S]):
    host_lengths = False
    writes_padding = True

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        if most_rows(setup) > MOST_ROWS:
            return f"a step may have {most_rows(setup)} rows, and the most is {MOST_ROWS}"
        return architecture_unserved(setup)

    @classmethod
    def _unusable(cls) -> str | None:
        return flashinfer.unusable()

    def __init__(self, setup: Setup[S]) -> None:
        from .tails import ClearTails  # loads Triton, which listing drivers must not

        super().__init__(setup)
        self._library, self._tails = flashinfer.library(), ClearTails(setup)
        self._tables: PerPlan[Tensor] = PerPlan()
        self._processors = machine_of(setup.driver).processors
        counters = max(most_rows(setup) * self.spec.heads, self._processors) + 8
        with torch.inference_mode(False):
            self._columns = torch.arange(self._width(setup.limits.context), device=self.device)
            # A launch needs these at zero and leaves them so, which the workspace cannot promise.
            self._counters = [
                torch.zeros(counters, dtype=torch.int32, device=self.device)
                for _ in range(setup.limits.lanes)
            ]
        self.metadata += 16 * most_rows(setup) + 2 * setup.limits.tokens + 16

    def bind(self, caches: Sequence[Cache]) -> None:
        self._tails.bind(caches)

    def _width(self, keys: int) -> int:
        """Pages of the tiles that hold so many keys."""
        return -(-keys // KEY_TILE) * KEY_TILE // self.setup.page_size

    def _decode_bytes(self, value_dim: int) -> int:
        """An LSE's statistics, then the partial results of rows whose keys it splits."""
        statistics = lse_bytes(self.spec, most_rows(self.setup) * tiles(self.setup.limits.short))
        return statistics + self._processors * SPLIT_TILE * (8 + 2 * value_dim)

    def _schedule(self, rows: Rows) -> _Schedule:
        context = longest = self.setup.limits.context
        if not self.setup.device_lengths:
            longest = int((rows.past + rows.new).max(initial=1))
        schedule = _Schedule(
            tails=self._tails.plan(rows),
            counters=self._counters[rows.lane],
            longest=rows.max_new,
            most_keys=context if rows.bucket else longest,
            keys=rows.upload(np.zeros(rows.count, np.int32)),
            queries=self._plan_queries(rows),
        )
        size = most_rows(self.setup) * len(self._columns)
        make = partial(torch.zeros, size, dtype=torch.int32, device=self.device)
        derive = partial(self._derive, schedule, rows.table, self._width(longest))
        self._tables.fill(rows, None, make, derive)
        return schedule

    def _plan_queries(self, rows: Rows) -> Any:
        """Their bounds. Padding rows have none."""
        return rows.upload(bounds(np.pad(rows.new, (0, rows.count - len(rows.new)))))

    def _derive(
        self, schedule: _Schedule, row_table: tuple[Tensor, int, int], filled: int, memory: Tensor
    ) -> None:
        buffer, at, count = row_table
        rows = buffer[at : at + count * len(Column)].view(count, -1)
        keys = torch.add(rows[:, Column.PAST], rows[:, Column.NEW], out=schedule.keys)[:, None]
        last = (keys - 1).clamp_(min=0) // self.setup.page_size
        places = torch.minimum(self._columns[:filled], last).add_(rows[:, Column.KEYS, None])
        width = self._width(schedule.most_keys)
        schedule.table = memory[: count * width].view(count, width)
        schedule.table[:, :filled] = buffer[places].masked_fill_(keys == 0, 0)

    def run(self, plan: Any, call: Any, cache: Cache, workspace: Tensor) -> None:
        self._tails.run(plan.schedule.tails, None, cache, workspace)
        with torch.cuda.device_of(call.out):  # the library does not choose the device
            super().run(plan, call, cache, workspace)

    def _shared(self, schedule: _Schedule, workspace: Tensor) -> dict[str, Any]:
        """The arguments that its three entry points have in common."""
        return {
            "workspace_buffer": workspace[: self.workspace],
            "multi_ctas_kv_counter_buffer": schedule.counters,
            "bmm1_scale": self.spec.softmax_scale,
            "bmm2_scale": 1.0,
            "enable_pdl": False,  # it would start before the tails are cleared
            "backend": BACKEND,
        }


class _Attention(_Paged[hal.Attention]):
    specs = (hal.Attention,)

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        if reason := super()._unserved(setup):
            return reason
        if setup.spec.soft_cap:
            return "it has no soft cap"
        if setup.spec.window:  # and the row does not own that page, so may not clear it
            return "NaN behind a window, in the window's first page, would reach its output"
        return (
            sizes_unserved(setup.spec, HEAD_SIZES)
            or cache_unserved(setup)
            or _pages_unserved(setup.page_size, PAGE_SIZES)
        )

    def _unreadable(self, cache: Cache) -> str | None:
        k, v = cache["k"].stride(), cache["v"].stride()
        if k != v:
            return f"it takes one set of strides for k and v, not {k} and {v}"
        return super()._unreadable(cache)


class _Launch(NamedTuple):
    rows: slice
    tokens: slice
    longest: int
    by_query: Tensor
    by_key: Tensor


class TrtllmPrefill(_Attention):
    """Like the ragged kernel, it takes several launches for one long row among many."""

    name = "trtllm-prefill"
    roles = ("long",)
    capturable = False

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        self.workspace = lse_bytes(self.spec, most_tiles(setup))

    def _plan_queries(self, rows: Rows) -> list[_Launch]:
        launches, ends = [], bounds(rows.new).tolist()
        for some in launch_groups(rows.new, most_tiles(self.setup)):
            own = bounds(rows.new[some])
            launch = _Launch(
                rows=some,
                tokens=slice(ends[some.start], ends[some.stop]),
                longest=int(rows.new[some].max()),
                by_query=rows.upload(own),
                by_key=rows.upload(np.zeros_like(own)),
            )
            launches.append(launch)
        return launches

    def _derive(
        self, schedule: _Schedule, row_table: tuple[Tensor, int, int], filled: int, memory: Tensor
    ) -> None:
        super()._derive(schedule, row_table, filled, memory)
        for launch in schedule.queries:
            torch.cumsum(schedule.keys[launch.rows], 0, dtype=torch.int32, out=launch.by_key[1:])

    def _attend(
        self, schedule: _Schedule, call: AttentionCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor | None:  # fmt: skip
        q, found = readable(call.q, len(out)), _new_lse(out, lse)
        for rows, tokens, longest, by_query, by_key in schedule.queries:
            self._library.prefill.trtllm_batch_context_with_kv_cache(
                query=q[tokens],
                kv_cache=(cache["k"], cache["v"]),
                kv_layout="NHD",
                block_tables=schedule.table[rows],
                seq_lens=schedule.keys[rows],
                max_q_len=longest,
                max_kv_len=schedule.most_keys,
                batch_size=rows.stop - rows.start,
                cum_seq_lens_q=by_query,
                cum_seq_lens_kv=by_key,
                out=out[tokens],
                lse=None if found is None else found[tokens],
                **self._shared(schedule, workspace),
            )
        return _in_base_e(found)


class TrtllmDecode(_Attention):
    name = "trtllm-decode"
    roles = ("short",)

    def __init__(self, setup: Setup[hal.Attention]) -> None:
        super().__init__(setup)
        self.workspace = self._decode_bytes(self.spec.head_dim)

    def _attend(
        self, schedule: _Schedule, call: AttentionCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor | None:  # fmt: skip
        q, found = readable(call.q, len(out)), _new_lse(out, lse)
        some, queries = slice(None), {"q_len_per_req": 1}
        if schedule.longest == 1:  # a bucket's rows and tokens may differ in number
            some = slice(min(len(q), len(schedule.keys)))
        else:
            lengths = {"max_q_len": schedule.longest, "cum_seq_lens_q": schedule.queries}
            queries = {"q_len_per_req": None, **lengths}  # type: ignore[dict-item]
        self._library.decode.trtllm_batch_decode_with_kv_cache(
            query=q[some],
            kv_cache=(cache["k"], cache["v"]),
            kv_layout="NHD",
            block_tables=schedule.table[some],
            seq_lens=schedule.keys[some],
            max_seq_len=schedule.most_keys,
            out=out[some],
            lse=None if found is None else found[some],
            **queries,
            **self._shared(schedule, workspace),
        )
        return _in_base_e(found)


class _LatentQueries(NamedTuple):
    bounds: Tensor
    row: Tensor  # of each token
    later: Tensor  # tokens after it in its row


class TrtllmAbsorbed(_Paged[hal.LatentAttention]):
    """It gives no LSE for rows of several lengths. For one, each token is a request of its own."""

    name = "trtllm-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)
    joined_latent = True

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        return super()._unserved(setup) or latent_unserved(setup.spec, setup.dtype, setup.page_size)

    def __init__(self, setup: Setup[hal.LatentAttention]) -> None:
        super().__init__(setup)
        self.workspace = self._decode_bytes(self.spec.latent_dim)

    def _unreadable(self, cache: Cache) -> str | None:
        if rejoined(cache) is None:
            return "each token's rope must follow its latent, as HAL_CUDA_JOIN_LATENT=1 lays them"
        return super()._unreadable(cache)

    def bind(self, caches: Sequence[Cache]) -> None:
        super().bind(caches)
        self._joined = {id(cache): rejoined(cache) for cache in caches}

    def _plan_queries(self, rows: Rows) -> _LatentQueries | None:
        if rows.max_new == 1:
            return None
        new, spare = rows.new, (0, rows.tokens - int(rows.new.sum()))
        row, later = np.repeat(np.arange(len(new)), new), -spans(1 - new, new)
        # A spare token is given no keys.
        later = np.pad(later, spare, constant_values=self.setup.limits.context)
        by_token = rows.upload(np.pad(row, spare)), rows.upload(later)
        return _LatentQueries(super()._plan_queries(rows), *by_token)

    def _attend(
        self, schedule: _Schedule, call: AbsorbedCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor | None:  # fmt: skip
        q = torch.cat([readable(x, len(out)) for x in (call.q_latent, call.q_rope)], -1)
        table, keys, queries = schedule.table, schedule.keys, schedule.queries
        attend = partial(
            self._library.mla.trtllm_batch_decode_with_kv_cache_mla,
            kv_cache=self._joined[id(cache)],
            qk_nope_head_dim=self.spec.nope_dim,
            kv_lora_rank=self.spec.latent_dim,
            qk_rope_head_dim=self.spec.rope_dim,
            max_seq_len=schedule.most_keys,
            **self._shared(schedule, workspace),
        )
        if queries and not lse:
            lengths = {"cum_seq_lens_q": queries.bounds, "max_q_len": schedule.longest}
            attend(query=q, block_tables=table, seq_lens=keys, out=out, **lengths)
            return None
        if queries:
            table, keys = table[queries.row], (keys[queries.row] - queries.later).clamp_(min=0)
        found = _new_lse(out, lse)
        requests, most = min(len(q), len(keys)), most_rows(self.setup)
        for first in range(0, requests, most):
            some = slice(first, min(first + most, requests))
            attend(
                query=q[some, None],
                block_tables=table[some],
                seq_lens=keys[some],
                out=out[some, None],
                lse=None if found is None else found[some],
                return_lse=lse,
                return_lse_base="basee",
            )
        return found


def _new_lse(out: Tensor, wanted: bool) -> Tensor | None:
    return out.new_empty(out.shape[:2], dtype=torch.float32) if wanted else None


def _in_base_e(lse: Tensor | None) -> Tensor | None:
    return None if lse is None else lse.mul_(math.log(2))
