"""The edge of a window: the keys of the block in which it starts.

The operator loads whole tiles and hides keys by arithmetic, so a NaN behind the window would reach
the result, and a page may hold one there. A row's table therefore starts at the next block, its
origin. The edge is copied backwards, which puts whatever lies behind the window past the end of the
keys. Each query that sees some of it is a request on that copy, and the two results are merged.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import hal
from hal.plugins import Array, MergeCall, Rows, Setup

from .blocks import count_blocks, find_blocks
from .fused import Fused, Result
from .limits import BLOCK, MOST_REQUESTS
from .merge import merge
from .paged import joined, most_tokens
from .requests import Call, Calls, Requests, Tokens


class EdgePlan(NamedTuple):
    queries: slice | Tensor  # the tokens that get a request
    tops: Tensor  # [copies, 1]: the cell from which each copy runs backwards
    calls: list[Call]
    unseen: Tensor  # [2, queries, 1]: 1 where a query has no key from its origin on; in the edge


class Edge:
    def __init__(self, setup: Setup[hal.Attention], window: int, fused: Fused) -> None:
        self._spec, self._page_size, self._fused = setup.spec, setup.page_size, fused
        # Then a query may lie in the edge itself, and needs a copy that starts with its own key.
        self.narrow = window < BLOCK
        self._backwards = torch.arange(BLOCK, dtype=torch.int32, device=setup.driver.device)
        self._calls = Calls(cumulative=True)
        self.metadata = 5 * most_tokens(setup) + 16

    def origins(self, rows: Rows) -> Array:
        """By row, the first multiple of a block that its first query reaches or precedes."""
        return np.asarray(count_blocks(self._spec.first_reached(rows.past)) * BLOCK)

    def plan(self, rows: Rows, tokens: Tokens, origins: Array) -> EdgePlan | None:
        """With a bucket every token is a request, and one that sees nothing gets a stray key."""
        stops = np.minimum(origins, tokens.position + 1)
        keys = stops - self._spec.first_reached(tokens.position)
        seeing = np.flatnonzero(keys > 0)
        queries: slice | Tensor
        if rows.bucket is not None:
            count, places, queries = rows.tokens, seeing, slice(None)
        elif len(seeing):
            count, places, queries = len(seeing), np.arange(len(seeing)), rows.upload(seeing)
        else:
            return None

        row, top = tokens.row[seeing], stops[seeing] - 1
        copies, copy = np.unique(seeing if self.narrow else row, return_inverse=True)
        most_copies = rows.tokens if self.narrow else rows.count
        tops = np.zeros((most_copies if rows.bucket else len(copies), 1), np.int32)
        tops[copy, 0] = find_blocks(rows, row, top // BLOCK, self._page_size) * BLOCK + top % BLOCK

        requests = Requests(
            ends=np.arange(count) + 1,
            keys=np.ones(count, np.int64),
            table=np.zeros((count, 1), np.int32),
        )
        requests.keys[places], requests.table[places, 0] = keys[seeing], copy
        unseen = np.zeros((2, count, 1), np.int32)
        unseen[0, places, 0] = tokens.position[seeing] < origins[seeing]
        unseen[1] = 1
        unseen[1, places] = 0
        return EdgePlan(
            queries=queries,
            tops=rows.upload(tops),
            calls=self._calls.plan(rows, requests, MOST_REQUESTS),
            unseen=rows.upload(unseen),
        )

    def add(self, plan: EdgePlan, q: Tensor, k: Tensor, v: Tensor, rest: Result) -> Result:
        """`rest` is the result from the origins on, with its LSE. It is overwritten."""
        cells = (plan.tops - self._backwards).clamp_(min=0).flatten()
        k, v = (x.flatten(0, 1).index_select(0, cells).unflatten(0, (-1, BLOCK)) for x in (k, v))
        q = q[plan.queries]
        edge = joined(
            [
                self._fused(
                    q[call.queries],
                    k,
                    v,
                    call.lengths,
                    causal=False,
                    lse=True,
                    block_table=call.table,
                )
                for call in plan.calls
            ]
        )
        assert rest.lse is not None and edge.lse is not None
        unseen = plan.unseen != 0
        both = MergeCall(
            out_a=rest.out[plan.queries],
            lse_a=rest.lse[plan.queries].masked_fill(unseen[0], -torch.inf),
            out_b=edge.out,
            lse_b=edge.lse.masked_fill(unseen[1], -torch.inf),
            out=edge.out,
            lse=edge.lse,
        )
        merge(both)
        rest.out[plan.queries], rest.lse[plan.queries] = both.out, both.lse
        return rest
