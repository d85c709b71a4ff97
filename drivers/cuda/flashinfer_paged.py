"""FlashInfer's attention over pages, and over MLA's latent.

It serves requests: adjacent queries, the last of which sees all of the request's keys. It plans on
the host, and its launches follow from the numbers of requests and of queries. A bucket fixes both:
its spare tokens become requests without keys.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import AbsorbedCall, Array, AttentionCall, Cache, Rows, Setup, spans, to_device

from ..machine import machine_of
from . import flashinfer_library as flashinfer
from .library import PerPlan, most_rows, most_tokens, readable, sizes_unserved
from .paged import PagedKernel, cache_unserved, latent_unserved
from .ragged import bounds

S = TypeVar("S", bound=hal.Attention | hal.LatentAttention)

MOST_LISTED = 2**32 - 1  # tokens in the pages of all requests: it counts them in 32 bits
LATENT_TILE = 64  # (query, head) pairs
MOST_LATENT_TILES = 16384


class Requests(NamedTuple):
    """int32 on the host."""

    queries: Array  # cumulative
    listed: Array  # cumulative counts of pages
    pages: Array
    keys: Array  # from the start of each request's first page
    single: bool  # each has one query


def _by_token(setup: Setup[Any]) -> bool:
    """Whether each token is a request. The MLA kernel's mask fails if a tile cuts a token."""
    return isinstance(setup.spec, hal.LatentAttention) and LATENT_TILE % setup.spec.heads != 0


def _pages_of_a_row(setup: Setup[Any]) -> int:
    return -(-setup.limits.context // setup.page_size)


class _Paged(PagedKernel[S]):
    writes_padding = True

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        if setup.device_lengths:
            return "it plans on the host, and the lengths may be on the device"
        requests = most_tokens(setup) if _by_token(setup) else most_rows(setup)
        if (listed := requests * _pages_of_a_row(setup) * setup.page_size) > MOST_LISTED:
            return f"a step may list the pages of {listed} tokens, and the most is {MOST_LISTED}"
        return None

    @classmethod
    def _unusable(cls) -> str | None:
        return flashinfer.unusable()

    def __init__(self, setup: Setup[S]) -> None:
        super().__init__(setup)
        self._scratch = flashinfer.scratch_by_lane(setup, self._scratch_bytes())
        self._wrappers: PerPlan[Any] = PerPlan()
        self._uploads: dict[int, torch.Event] = {}  # each wrapper's last, by its id

    def bind(self, caches: Sequence[Cache]) -> None:
        for lane in range(self.setup.limits.lanes):
            self._wrappers.get(lane, None, 0, partial(self._wrapper, lane, None, 0))

    def _requests(self, rows: Rows) -> Requests:
        size, window = self.setup.page_size, getattr(self.spec, "window", None)
        owner, new, past = np.arange(len(rows.new)), rows.new, rows.past
        single = rows.max_new == 1 or _by_token(self.setup)
        if single:
            owner, past = np.repeat(owner, new), spans(past, new)
            new = np.ones_like(past)
        first = np.maximum(past - (window - 1), 0) // size if window else np.zeros_like(past)
        keys = past + new - first * size
        counts = -(-keys // size)
        pages = rows.pages(np.repeat(owner, counts), spans(first, counts))
        if rows.bucket:
            spare = rows.tokens - int(new.sum())
            padding = [1] * spare if single else [0] * (rows.count - len(new)) + [spare]
            new = np.append(new, np.array(padding, np.int64))
            keys, counts = (np.pad(x, (0, len(padding))) for x in (keys, counts))
        pages, keys = pages.astype(np.int32), keys.astype(np.int32)
        return Requests(bounds(new), bounds(counts), pages, keys, single)

    def _schedule(self, rows: Rows) -> Any:
        requests, schedule = self._requests(rows), SimpleNamespace()

        def make() -> Any:
            if not rows.bucket:
                return self._wrapper(rows.lane, None, 0)
            count = len(requests.keys)
            sizes = count + 1, count + 1, count * _pages_of_a_row(self.setup), count
            tables = [torch.zeros(n, dtype=torch.int32, device=self.device) for n in sizes]
            return self._wrapper(rows.lane, tables, rows.tokens)

        def plan(wrapper: Any) -> None:
            schedule.wrapper = wrapper
            # The wrappers for decode and MLA overwrite their pinned memory without this wait.
            if (upload := self._uploads.get(id(wrapper))) is not None:
                upload.synchronize()
            self._plan(wrapper, requests)
            if (stream := self.setup.driver.stream()) is not None:
                self._uploads[id(wrapper)] = stream.record_event(upload)

        self._wrappers.fill(rows, rows.bucket, make, plan)
        return schedule

    @abstractmethod
    def _scratch_bytes(self) -> int: ...

    @abstractmethod
    def _wrapper(self, lane: int, tables: list[Tensor] | None, tokens: int) -> Any:
        """For a bucket, with fixed `tables` in the order of `Requests`, and its `tokens`."""

    @abstractmethod
    def _plan(self, wrapper: Any, requests: Requests) -> None: ...


class _Attention(_Paged[hal.Attention]):
    specs = (hal.Attention,)

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        fp8 = machine_of(setup.driver).fp8 if setup.spec.head_dim % 128 == 0 else ()
        return (
            sizes_unserved(setup.spec, flashinfer.HEAD_SIZES)
            or cache_unserved(setup, *fp8)
            or super()._unserved(setup)
        )

    def _unreadable(self, cache: Cache) -> str | None:
        k, v = cache["k"].stride(), cache["v"].stride()
        if k != v and self.spec.head_dim == self.spec.out_dim:
            return f"it was compiled for equal strides of k and v, not {k} and {v}"
        return super()._unreadable(cache)

    def _scratch_bytes(self) -> int:
        return flashinfer.partial_bytes(self.setup)

    def _wrapper(self, lane: int, tables: list[Tensor] | None, tokens: int) -> Any:
        options: dict[str, Any] = {}
        if tables:
            names = "qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len"
            options = {f"{name}_buf": table for name, table in zip(names, tables)}
            options |= {"use_cuda_graph": True, "max_total_num_rows": tokens}
        kind = "BatchPrefillWithPagedKVCacheWrapper"
        return flashinfer.prefill_wrapper(kind, self.setup, self._scratch[lane], **options)

    def _plan(self, wrapper: Any, requests: Requests) -> None:
        spec, size = self.spec, self.setup.page_size
        in_last_page = np.minimum((requests.keys - 1) % size + 1, requests.keys)
        wrapper.plan(
            torch.from_numpy(requests.queries),
            torch.from_numpy(requests.listed),
            to_device(requests.pages, self.device),  # the wrapper would wait for this copy
            torch.from_numpy(in_last_page),
            num_qo_heads=spec.heads,
            num_kv_heads=spec.kv_heads,
            head_dim_qk=spec.head_dim,
            page_size=size,
            head_dim_vo=spec.out_dim,
            causal=True,
            sm_scale=spec.softmax_scale,
            window_left=min(spec.window, self.setup.limits.context) - 1 if spec.window else -1,
            logits_soft_cap=spec.soft_cap and float(spec.soft_cap),
            q_data_type=self.setup.dtype,
            kv_data_type=spec.cache_dtype or self.setup.dtype,
        )

    def _attend(
        self, schedule: Any, call: AttentionCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor | None:  # fmt: skip
        q, k_scale, v_scale = readable(call.q, len(out)), call.k_scale, call.v_scale
        if isinstance(k_scale, Tensor):  # it takes only a number
            q, k_scale = (q.float() * k_scale.reshape(())).to(q.dtype).contiguous(), None
        result = schedule.wrapper.run(
            q,
            (cache["k"], cache["v"]),
            k_scale=k_scale and float(k_scale),
            out=out,
            return_lse=lse,
            lse_base="ln",
        )
        if isinstance(v_scale, Tensor):
            out.mul_(v_scale.reshape(1))  # with an axis, a float32 scale is not rounded first
        elif v_scale not in (None, 1):
            out.mul_(v_scale)
        return result[1] if lse else None


class FlashInferPrefill(_Attention):
    name = "flashinfer-prefill"
    roles = ("long",)


class FlashInferDecode(_Attention):
    """The prefill wrapper, which puts a KV head's queries in one tile of the matrix units."""

    name = "flashinfer-decode"
    roles = ("short",)


class FlashInferAbsorbed(_Paged[hal.LatentAttention]):
    name = "flashinfer-absorbed"
    specs = (hal.LatentAttention,)
    roles = ("absorbed",)

    @classmethod
    def _unserved(cls, setup: Setup[Any]) -> str | None:
        tiles = most_tokens(setup) * -(-setup.spec.heads // LATENT_TILE) + most_rows(setup)
        if (tiles := tiles + machine_of(setup.driver).processors) > MOST_LATENT_TILES:
            return f"a step may need {tiles} tiles, and its planner holds {MOST_LATENT_TILES}"
        return latent_unserved(setup) or super()._unserved(setup)

    def _scratch_bytes(self) -> int:
        pairs = 2 * machine_of(self.setup.driver).processors * LATENT_TILE
        return pairs * (2 * self.spec.latent_dim + 4)

    def _wrapper(self, lane: int, tables: list[Tensor] | None, tokens: int) -> Any:
        return flashinfer.library().mla.BatchMLAPagedAttentionWrapper(
            self._scratch[lane], bool(tables), *tables or (), backend=flashinfer.backend(self.setup)
        )

    def _plan(self, wrapper: Any, requests: Requests) -> None:
        spec, tables = self.spec, map(torch.from_numpy, requests[:4])
        wrapper.plan(
            metadata=flashinfer.library().mla.MLAPlanMetadata.csr(*tables),
            num_heads=spec.heads,
            head_dim_ckv=spec.latent_dim,
            head_dim_kpe=spec.rope_dim,
            page_size=self.setup.page_size,
            causal=not requests.single,
            sm_scale=spec.softmax_scale,
            q_data_type=self.setup.dtype,
            kv_data_type=self.setup.dtype,
            query_layout="split",
            kv_cache_layout="split",
            lse_mode="basee",
        )

    def _attend(
        self, schedule: Any, call: AbsorbedCall, cache: Cache, out: Tensor, lse: bool,
        workspace: Tensor,
    ) -> Tensor:  # fmt: skip
        found: Tensor = schedule.wrapper.run(
            query=(readable(call.q_latent, len(out)), readable(call.q_rope, len(out))),
            kv_cache=(cache["latent"], cache["rope"]),
            out=out,
            return_lse=True,  # a plan fixes this, before any call says whether it wants one
            return_lse_base_on_e=True,
        )[1]
        return found
