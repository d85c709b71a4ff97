"""A step's rows as the attention operator's requests.

A request is a run of adjacent queries, the last of which sees the last of the request's keys. Its
keys start at the start of a block.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

import hal
from hal.plugins import Array, Rows, spans

from .blocks import find_blocks
from .graphs import Lengths
from .limits import BLOCK, MOST_LATENT_QUERIES


class Tokens(NamedTuple):
    """An entry for each token of the rows, without a bucket's padding."""

    row: Array
    position: Array

    @staticmethod
    def of(rows: Rows) -> "Tokens":
        return Tokens(np.repeat(np.arange(len(rows.new)), rows.new), spans(rows.past, rows.new))


class Requests(NamedTuple):
    ends: Array  # of their queries, among the tokens
    keys: Array
    table: Array  # [requests, blocks]


class Call(NamedTuple):
    """The requests of one call of the operator."""

    queries: slice
    lengths: Lengths
    table: Tensor


def count_requests(rows: int, tokens: int, cuts: int) -> int:
    """Enough for any step of a bucket: the rows, each with so many cuts, and the padding."""
    return min(tokens, rows * (1 + cuts) + -(-(tokens - rows) // MOST_LATENT_QUERIES))


def request_ends(rows: Rows, tokens: Tokens, origins: Array, cuts: int) -> Array:
    """A row is cut where its tokens' origin changes, and where they reach it.

    A bucket fixes the number of requests and of tokens, and none may be empty. So its spare tokens
    become requests of their own, and more cuts are made until the count is right.
    """
    live = len(origins)
    last = np.zeros(rows.tokens, bool)
    last[np.cumsum(rows.new) - 1] = True
    last[:live] |= (np.diff(origins, append=origins[-1:]) != 0) | (tokens.position + 1 == origins)
    if rows.bucket is not None:
        last[live:][::-MOST_LATENT_QUERIES] = True
        missing = count_requests(rows.count, rows.tokens, cuts) - last.sum()
        last[np.flatnonzero(~last)[::-1][:missing]] = True  # padding first: a cut row is read twice
    return np.flatnonzero(last) + 1


def paged_requests(
    rows: Rows, tokens: Tokens, origins: Array, ends: Array, *, page_size: int, width: int
) -> Requests:
    """`origins` has the position of each token's first listed key, and `width` is a bucket's.

    Padding, and tokens that lie before their origin, attend to block 0. Discard their results.
    """
    real = np.flatnonzero(ends <= len(origins))
    real = real[(tokens.position >= origins)[ends[real] - 1]]
    last = ends[real] - 1
    keys = np.diff(ends, prepend=0)
    keys[real] = tokens.position[last] + 1 - origins[last]
    used = -(-keys[real] // BLOCK)
    table = np.zeros((len(ends), width if rows.bucket else used.max(initial=1)), np.int32)
    blocks = spans(origins[last] // BLOCK, used)
    found = find_blocks(rows, tokens.row[last].repeat(used), blocks, page_size)
    table[real.repeat(used), spans(np.zeros_like(used), used)] = found
    return Requests(ends, keys, table)


class Calls:
    """Uploads requests. It keeps each bucket's lengths where its graph will look for them."""

    def __init__(self, *, cumulative: bool) -> None:
        self._cumulative = cumulative  # as packed queries have their lengths
        self._replayed: dict[tuple[int, hal.Bucket], Lengths] = {}

    def plan(self, rows: Rows, requests: Requests, most: int) -> list[Call]:
        """Calls of at most so many requests."""
        table, counts = rows.upload(requests.table), np.diff(requests.ends, prepend=0)
        calls = []
        for low in range(0, len(counts), most):
            some = slice(low, low + most)
            lengths = Lengths()
            if rows.bucket is not None:  # with the lane, it fixes the table's address
                lengths = self._replayed.setdefault((table[some].data_ptr(), rows.bucket), lengths)
            lengths.queries = (counts[some].cumsum() if self._cumulative else counts[some]).tolist()
            lengths.keys = requests.keys[some].tolist()
            queries = slice(int(requests.ends[low] - counts[low]), int(requests.ends[some][-1]))
            calls.append(Call(queries, lengths, table[some]))
        return calls
