"""The Triton kernels around FlashMLA's, for rows whose tokens are adjacent.

`locate` turns a token's indices into places in the library's keys, and withholds those that the
token cannot see. `unpack` copies sequences' records to bfloat16, for prefill. `finish` gives such a
token NaN, and the LSE its sink. The first and the last have a program for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

import hal
from hal.plugins import Cache, Setup, SparseCall

from ..triton_kernels.attention.language import LogTotals
from ..triton_kernels.common.arguments import Pages, Tokens
from ..triton_kernels.common.language import (
    INTERPRETED,
    KEYS,
    NEW,
    PAST,
    Args,
    at_token,
    entry_of,
    load_floats,
    steps,
    when,
)
from ..triton_kernels.common.program import (
    INT,
    ROWS,
    STRIDE,
    VECTOR,
    Compiler,
    padded,
    pointer,
    view,
    view_type,
)
from ..triton_kernels.common.token_language import SCANNED_ROWS, Token, row_of, token_of
from ..triton_kernels.sparse.attention import indices_type
from ..triton_kernels.sparse.language import cells_of
from ..triton_kernels.sparse.records import Packing, load_bytes, load_narrow

HEADS_AT_ONCE = tl.constexpr(16)
# What `locate` found of a token.
ATTENDS, EMPTY, UNSEEN, SPARE = (tl.constexpr(n) for n in range(4))


class Located(NamedTuple):
    """By token."""

    locations: Any  # padded with -1
    lengths: Any  # from which on all are -1, and at least 1
    outcomes: Any


@dataclass(frozen=True)
class Constants:
    page_entries: int
    ratio: int
    top_k: int
    width: int  # of `locations`
    block: int  # the same, padded
    record: Packing | None
    unpacked: int  # entries by one program, or 0
    plain: int  # channels of a record, after the 8-bit ones
    plain_block: int
    heads: int
    value_dim: int
    sinks: bool
    warps: int = 4
    stages: int = 1
    follows: bool = False


@triton.jit
def locate(
    indices: Args, given: tl.tensor, located: Args, rows: Args, firsts: tl.tensor,
    page_step: tl.tensor, row_step: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """`firsts` has where each row's entries are unpacked. Otherwise the steps say where one is."""
    number, place = tl.program_id(0), tl.arange(0, S.block)
    own = indices.base + number.to(tl.int64) * indices.token_stride
    entry = tl.load(own + place, when(number < given, place < S.top_k), -1)
    row = row_of(rows, number, tl.arange(0, SCANNED_ROWS))
    token = token_of(rows, row, number)
    visible = tl.where(token.exists, (token.position + 1) // S.ratio, 0)
    held = (entry >= 0) & (entry < visible)
    if S.unpacked > 0:
        location = tl.load(firsts + row) + entry
    else:
        page, within = cells_of(token, entry, held, S)
        location = page.to(tl.int32) * page_step + within.to(tl.int32) * row_step
    target = located.locations + number.to(tl.int64) * S.width + place
    tl.store(target, tl.where(held, location, -1), place < S.width)
    # One maximum finds both the last place that is read, and whether any index is unseen.
    length = tl.max(tl.where(held, place + 1, tl.where(entry >= 0, S.block + 1, 0)), 0)
    outcome = tl.where(length > S.block, UNSEEN, tl.where(length == 0, EMPTY, ATTENDS))
    tl.store(located.lengths + number, tl.where(outcome == ATTENDS, length, 1))
    tl.store(located.outcomes + number, tl.where(token.exists, outcome, SPARE))


@triton.jit
def unpack(
    records: Args, keys: tl.tensor, rows: Args, firsts: tl.tensor, low: tl.tensor, high: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """For the rows from `low` to `high`. A program owns some entries of one."""
    first, begun = tl.program_id(0) * S.unpacked, tl.zeros([SCANNED_ROWS], tl.int32)
    for begin in steps(low, high, SCANNED_ROWS):
        some = begin + tl.arange(0, SCANNED_ROWS)
        begun += (tl.load(firsts + some, some < high, 2**31 - 1) <= first).to(tl.int32)
    row = low + tl.sum(begun, 0) - 1
    own = entry_of(rows, row)
    last = Token(
        True, 0, tl.load(own + PAST) + tl.load(own + NEW) - 1, rows.base + tl.load(own + KEYS)
    )
    entry = first - tl.load(firsts + row) + tl.arange(0, S.unpacked)
    held = entry < (last.position + 1) // S.ratio
    page, within = cells_of(last, entry, held, S)
    cells = records.base + page * records.page_stride + within * records.token_stride
    place = (first + tl.arange(0, S.unpacked)).to(tl.int64)
    target = keys + place[:, None] * (S.record.channels + S.plain)

    column = tl.arange(0, S.record.width)[None, :]
    narrowed = load_narrow(cells, held, tl.bfloat16, S.record)
    if S.plain > 0:
        later = tl.arange(0, S.plain_block)[None, :]
        mask = held[:, None] & (later < S.plain)
        plain = load_bytes(cells[:, None] + S.record.plain_at, later, mask, tl.bfloat16, True)
        tl.store(target + S.record.channels + later, plain, mask)
    tl.store(target + column, narrowed, held[:, None] & (column < S.record.channels))


@triton.jit
def finish(
    found: tl.tensor, found_lse: Args, copies: tl.tensor, outcomes: tl.tensor, sinks: Args,
    out: Args, lse: Args, first: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """`found` is the library's, for the tokens from `first` on. Unless `copies`, it is in `out`."""
    number = tl.program_id(0).to(tl.int64)
    token = first + number
    if S.follows and not INTERPRETED:
        gdc_wait()
    outcome = tl.load(outcomes + token)
    if lse.wanted != 0:
        head = tl.arange(0, S.heads)
        cell = found_lse.base + number * found_lse.token_stride + head * found_lse.head_stride
        total = tl.where(outcome == ATTENDS, tl.load(cell), float("-inf"))
        if S.sinks:
            sink = load_floats(sinks, head * sinks.stride, head < S.heads)
            top = tl.maximum(total, sink)
            shift = tl.where(top == float("-inf"), 0.0, top)
            both = shift + tl.log(tl.exp(total - shift) + tl.exp(sink - shift))
            total = tl.where(outcome == SPARE, total, both)
        tl.store(
            lse.base + token * S.heads + head, tl.where(outcome == UNSEEN, float("nan"), total)
        )
    if (outcome != ATTENDS) | (copies != 0):
        column = tl.arange(0, S.value_dim)[None, :]
        instead = tl.where(outcome == UNSEEN, float("nan"), 0.0)
        for low in steps(0, S.heads, HEADS_AT_ONCE):
            some = (low + tl.arange(0, HEADS_AT_ONCE)[:, None]).to(tl.int64)
            x = tl.load(found + (number * S.heads + some) * S.value_dim + column)
            x = tl.where(outcome == ATTENDS, x.to(tl.float32), instead)
            tl.store(at_token(out, token, some) + column, x.to(tl.bfloat16))


class AroundFlashMla(Compiler):
    """For bfloat16, and a cache that is aligned to vectors."""

    def __init__(self, setup: Setup[hal.SparseAttention], width: int, unpacked: int) -> None:
        """A program unpacks `unpacked` entries. With 0, the library reads the cache itself."""
        super().__init__(setup.driver)
        spec, record = setup.spec, setup.spec.record(setup.dtype)
        sizes: dict[str, Any] = {
            "page_entries": setup.page_size // spec.ratio,
            "ratio": spec.ratio,
            "top_k": spec.top_k,
            "width": width,
            "block": padded(width),
            "record": record and Packing.of(record),
            "unpacked": unpacked,
            "plain": spec.rope_dim,
            "plain_block": padded(spec.rope_dim),
            "heads": spec.heads,
            "value_dim": spec.out_dim,
            "sinks": spec.sinks,
        }
        ints, halves = pointer(torch.int32), pointer(torch.bfloat16)
        floats = pointer(torch.float32, 4)
        self._locate = self.compile(
            locate,
            Constants(**sizes, warps=8),
            indices=indices_type(spec),
            located=Located(ints, ints, ints),
            rows=ROWS,
            firsts=ints,
        )
        self._finish = self.compile(
            finish,
            Constants(**sizes, follows=True),
            found=halves,
            found_lse=Tokens(floats, STRIDE, STRIDE),
            outcomes=ints,
            sinks=VECTOR,
            out=Tokens(*view_type(torch.bfloat16, spec.out_dim, 2)),
            lse=LogTotals(floats, INT),
        )
        if record and unpacked:
            records = Pages(*view_type(torch.uint8, record.bytes, 3))
            self._unpack = self.compile(
                unpack, Constants(**sizes), records=records, keys=halves, rows=ROWS, firsts=ints
            )

    def locate(
        self, tokens: int, indices: Tensor, located: Sequence[Tensor], table: Any,
        firsts: Tensor | None, strides: Sequence[int],
    ) -> None:  # fmt: skip
        firsts = self.nothing.view(torch.int32) if firsts is None else firsts
        self._locate(tokens, view(indices), len(indices), tuple(located), table, firsts, *strides)

    def unpack(
        self, programs: int, cache: Cache, keys: Tensor, table: Any, firsts: Tensor, rows: range
    ) -> None:
        self._unpack(programs, view(cache["k"]), keys, table, firsts, rows.start, rows.stop)

    def finish(
        self, call: SparseCall, first: int, found: Tensor, found_lse: Tensor, outcomes: Tensor
    ) -> None:
        out = call.out[first : first + len(found)]
        lse = (self.nothing, 0) if call.lse is None else (call.lse, 1)
        given = found, (found_lse, *found_lse.stride()), int(found.data_ptr() != out.data_ptr())
        self._finish(
            len(out), *given, outcomes, self.floats(call.sinks), view(call.out), lse, first
        )
