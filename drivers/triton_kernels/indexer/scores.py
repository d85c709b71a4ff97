"""score(t, s) = Σ_h weights[t, h]·relu(q[t, h]·k[s]), for the tokens of one wave.

A wave is as many of the rows' tokens as have room for their scores in the workspace. A tile is a
few tokens of one row, and a program owns a piece of one tile's entries. Pieces are cut on the
device to about the same length, so a batch takes the time of its total length.

A product has a row for each entry, and a column for each pair of a token and a head. So an entry's
score depends on no other key, and what a page's tail holds stays in scores that nobody reads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.language import (
    INTERPRETED,
    KEYS,
    NEW,
    PACKED,
    PAST,
    START,
    Args,
    at_token,
    dot,
    entry_of,
    inline,
    load_floats,
    steps,
)
from ..sparse.records import Fp8, quantise, scaled

SCANNED = tl.constexpr(128)  # rows at a time
LEAST_PIECE = tl.constexpr(4)  # blocks of entries


@dataclass(frozen=True)
class Constants:
    heads: int
    head_dim: int
    top_k: int
    ratio: int
    page_entries: int
    dense: bool  # a page's keys have no gaps between them
    quantised: bool
    fp8: Fp8
    widened: bool  # 8-bit operands are multiplied as float16, whose sums keep more bits
    head_block: int
    channel_block: int
    entries: int  # in a block
    tokens: int  # in a tile
    products: int  # that share out its heads
    run: int  # heads of one token that are neighbours in a product
    warps: int
    stages: int
    registers: int


class Keys(NamedTuple):
    """[pages, entries, channels]"""

    base: Any
    page_stride: Any
    entry_stride: Any


class Strided(NamedTuple):
    """A tensor of two axes, of which the last is dense."""

    base: Any
    stride: Any


class Wave(NamedTuple):
    first: Any  # of the rows' tokens, laid end to end
    tokens: Any


class Piece(NamedTuple):
    entry: Any  # of its row
    token: Any  # the tile's first, within the row
    tokens: Any  # none for a program that has nothing to do
    last: Any  # entry that the tile sees
    low: Any  # blocks of entries
    high: Any


@inline
def _row_work(rows: Args, row: tl.tensor, wave: Args, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The range of a row's tokens that are in the wave and see more than `top_k` entries, the
    tiles that they make, and the blocks that the last of them sees."""
    entry, listed = entry_of(rows, row), row < rows.length
    new, past = tl.load(entry + NEW, listed, 0), tl.load(entry + PAST, listed, 0)
    begin = wave.first - tl.load(entry + PACKED, listed, 0)
    unscored: tl.constexpr = min((S.top_k + 1) * S.ratio - 1, 2**30)
    low = tl.maximum(tl.maximum(begin, unscored - past), 0)
    high = tl.minimum(begin + wave.tokens, new)
    tiles = tl.cdiv(tl.maximum(high - low, 0), S.tokens)
    return low, high, tiles, tl.where(tiles > 0, tl.cdiv((past + high) // S.ratio, S.entries), 0)


@inline
def own_piece(rows: Args, wave: Args, cuts: tl.tensor, S: tl.constexpr) -> Args:
    """There are at most `cuts` more pieces than tiles. The workspace bounds these sums."""
    total = tl.zeros([], tl.int32)
    for first in steps(0, rows.length, SCANNED):
        tiles, blocks = _row_work(rows, first + tl.arange(0, SCANNED), wave, S)[2:]
        total += tl.sum(tiles * blocks, 0)
    longest = tl.maximum(tl.cdiv(total, cuts), LEAST_PIECE)
    row, number, reached = tl.zeros([], tl.int32), tl.program_id(0), tl.zeros([], tl.int32)
    for first in steps(0, rows.length, SCANNED):
        tiles, blocks = _row_work(rows, first + tl.arange(0, SCANNED), wave, S)[2:]
        counts = tiles * tl.cdiv(blocks, longest)
        passed = reached + tl.cumsum(counts, 0) <= tl.program_id(0)
        row += tl.sum(passed.to(tl.int32), 0)
        number -= tl.sum(tl.where(passed, counts, 0), 0)
        reached += tl.sum(counts, 0)

    begin, end, row_tiles, row_blocks = _row_work(rows, row, wave, S)
    entry, pieces = entry_of(rows, row), tl.maximum(tl.cdiv(row_blocks, longest), 1)
    # Neighbours take the same entries for other tokens, so that the keys come from the L2 cache.
    piece, tile = number // tl.maximum(row_tiles, 1), number % tl.maximum(row_tiles, 1)
    token = begin + tile * S.tokens
    tokens = tl.where(row_tiles > 0, tl.minimum(end - token, S.tokens), 0)
    visible = (tl.load(entry + PAST, row_tiles > 0, 0) + token + tokens) // S.ratio
    own = tl.cdiv(visible, S.entries)
    size = tl.cdiv(own, pieces)
    return Piece(
        entry, token, tokens, visible - 1, piece * size, tl.minimum(own, piece * size + size)
    )


@inline
def _pairs(product: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The token and the head of each column. In this order, and with four tokens or more, one
    thread of an NVIDIA GPU gets all of a score's columns, and adds them up alone."""
    heads: tl.constexpr = S.head_block // S.products
    pair = tl.arange(0, S.tokens * heads)
    run = pair // S.run
    return run % S.tokens, product * heads + run // S.tokens * S.run + pair % S.run


@inline
def _queries(
    q: Args, weights: Args, piece: Args, product: tl.constexpr, fp8: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One product's queries [channels, pairs], and their weights, which take in their scales."""
    index, head = _pairs(product, S)
    head, channel = head.to(tl.int64), tl.arange(0, S.channel_block)[None, :]
    token = tl.load(piece.entry + START).to(tl.int64) + piece.token + index
    live = (index < piece.tokens) & (head < S.heads)
    source = at_token(q, token, head)[:, None] + channel
    queries = tl.load(source, live[:, None] & (channel < S.head_dim), 0.0)
    own = load_floats(weights, token * weights.token_stride + head * weights.head_stride, live)
    if S.quantised:
        if INTERPRETED or S.widened:
            queries, scales = quantise(queries, S.fp8)
            queries = queries.to(fp8, bitcast=True).to(tl.float16)
        else:  # the chip rounds alike, and far sooner
            queries, scales = scaled(queries, S.fp8)
            queries = queries.to(fp8)
        own *= scales
    return tl.trans(queries), own


@inline
def _operands(q: Args, weights: Args, piece: Args, fp8: tl.constexpr, S: tl.constexpr) -> Args:
    """The same for each product of the tile."""
    found: Args = (_queries(q, weights, piece, 0, fp8, S),)
    for i in tl.static_range(1, S.products):
        found += (_queries(q, weights, piece, i, fp8, S),)
    return found


@inline
def _weighted(keys: tl.tensor, operands: Args, product: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One product's share of the scores, as [entries, tokens]."""
    queries, weights = operands[product]
    zeros = tl.zeros([S.entries, queries.shape[1]], tl.float32)
    products = dot(keys.to(queries.dtype), queries, zeros, "ieee")
    terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
    if S.heads < S.head_block:  # an infinite key times a padding head's zeros is NaN
        terms = tl.where((_pairs(product, S)[1] < S.heads)[None, :], terms, 0.0)
    runs: tl.constexpr = S.head_block // S.products // S.run
    return tl.sum(tl.sum(tl.reshape(terms, [S.entries, runs, S.tokens, S.run]), 1), 2)


@triton.jit
def score_entries(
    q: Args, weights: Args, k: Args, k_scales: Args, scores: Args, rows: Args, wave: Args,
    cuts: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    piece = own_piece(rows, wave, cuts, S)
    if (piece.tokens <= 0) | (piece.low >= piece.high):
        return
    operands = _operands(q, weights, piece, k.base.dtype.element_ty, S)
    table = rows.base + tl.load(piece.entry + KEYS)
    place = tl.load(piece.entry + PACKED) + piece.token - wave.first  # of the tile, in the wave
    channel, token = tl.arange(0, S.channel_block)[None, :], tl.arange(0, S.tokens)[None, :]
    for block in steps(piece.low, piece.high, num_stages=S.stages):
        entries = block * S.entries + tl.arange(0, S.entries)
        if S.page_entries % S.entries == 0:
            page = tl.load(table + block // (S.page_entries // S.entries)).to(tl.int64)
            cell = block % (S.page_entries // S.entries) * S.entries + tl.arange(0, S.entries)
        else:
            unsigned = entries.to(tl.uint32)  # which divides far sooner
            number = (unsigned // S.page_entries).to(tl.int32)
            page = tl.load(table + number, entries <= piece.last, 0).to(tl.int64)[:, None]
            cell = (unsigned % S.page_entries).to(tl.int32)
        within = cell[:, None] * (S.head_dim if S.dense else k.entry_stride) + channel
        source = k.base + page * k.page_stride + within
        if S.head_dim == S.channel_block:
            keys = tl.load(source)
        else:
            keys = tl.load(source, channel < S.head_dim, 0.0)
        if S.quantised:
            scales = tl.load(k_scales.base + page * k_scales.stride + cell[:, None])
        found = _weighted(keys, operands, 0, S)
        for product in tl.static_range(1, S.products):
            found += _weighted(keys, operands, product, S)
        if S.quantised:
            found *= scales
        target = scores.base + (place + token) * scores.stride + entries[:, None]
        tl.store(target, found, token < piece.tokens)
