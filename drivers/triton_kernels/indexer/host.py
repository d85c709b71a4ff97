"""Launching the indexer's kernels, for as many tokens at a time as the workspace has room for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hal
from hal.plugins import Cache, Rows, Scratch, SelectCall, Setup

from ...machine import machine_of
from ..common.arguments import Tokens
from ..common.program import (
    HEAD_FLOATS,
    INT,
    ROWS,
    Program,
    TritonKernel,
    Type,
    by_cache,
    cdiv,
    padded,
    pointer,
    unreadable,
    view,
    view_type,
)
from ..sparse.records import Fp8
from . import best, scores, tiles
from .scores import Keys, Strided, Wave

MOST_WORKSPACE = 1 << 29  # bytes
ROUNDED_TO = 256  # entries: a token's scores end with a whole block
ROUNDS = 4  # of as many programs as the device can hold, where there are many tiles


class Scorer(NamedTuple):
    program: Program
    tokens: int  # of a tile
    resident: int  # programs that the device holds


class Launch(NamedTuple):
    first: int  # of the rows' tokens
    tokens: int
    programs: int  # that score
    cuts: int  # how many more pieces than tiles there may be


class Plan(NamedTuple):
    table: tuple[Any, ...]
    scorer: Scorer
    keep_best: Program
    width: int  # scores of a token; 0 if no token needs any
    launches: list[Launch]


def _score_constants(
    setup: Setup[hal.Indexer], most_tokens: int, dense: bool
) -> scores.Constants | None:
    """None if no tile fits the device."""
    spec, machine = setup.spec, machine_of(setup.driver)
    quantised = spec.cache_dtype is not None
    widened = quantised and setup.dtype == torch.float32
    itemsize = 1 + widened if quantised else setup.dtype.itemsize
    blocks = padded(spec.heads, 1), padded(spec.head_dim, 32 if quantised else 16)
    found = tiles.scores(machine, *blocks, itemsize, most_tokens)
    return found and scores.Constants(
        heads=spec.heads,
        head_dim=spec.head_dim,
        top_k=spec.top_k,
        ratio=spec.ratio,
        page_entries=setup.page_size // spec.ratio,
        dense=dense,
        quantised=quantised,
        fp8=Fp8.of(spec.cache_dtype or torch.float8_e4m3fn),
        widened=widened,
        head_block=blocks[0],
        channel_block=blocks[1],
        **found._asdict(),
    )


def _best_constants(setup: Setup[hal.Indexer]) -> list[best.Constants]:
    """The last serves any context. One before it is quicker, for up to its `few` scores."""
    spec, machine, short = setup.spec, machine_of(setup.driver), setup.role == "short"
    found = [] if short else [tiles.best_of_few(machine, spec.top_k)]
    if short or _width(spec, setup.limits.context) > found[0].few:
        found.append(tiles.best(machine, spec.top_k, few_tokens=short))
    follows = machine.architecture == "sm_90"
    return [best.Constants(spec.top_k, spec.ratio, follows=follows, **x._asdict()) for x in found]


def _width(spec: hal.Indexer, context: int) -> int:
    entries = context // spec.ratio
    return cdiv(entries, ROUNDED_TO) * ROUNDED_TO if entries > spec.top_k else 0


def _token_bytes(width: int, room: int) -> int:
    """Its scores, their marks and its candidates."""
    return 4 * (width + width // int(best.WORD.value) + room)


def _cuts(count: int, resident: int) -> int:
    """The pieces of a few tiles all run at once. Those of many are short, and even out. A tile's
    last piece adds half of one on average, for which the last round has to leave room."""
    if count <= resident // 8:
        return resident - count
    return max(ROUNDS * resident - count // 2, resident)


class TritonIndexer(TritonKernel[hal.Indexer]):
    name = "triton-indexer"
    specs = (hal.Indexer,)
    roles = ("long", "short")

    @classmethod
    def _decline(cls, setup: Setup[Any]) -> str | None:
        spec, context = setup.spec, setup.limits.context
        if spec.top_k > tiles.MOST_TOP_K:
            return f"top_k is {spec.top_k}, and it takes at most {tiles.MOST_TOP_K}"
        if _score_constants(setup, setup.limits.tokens, dense=True) is None:
            return "no tile of so many heads this wide fits the device"
        if _token_bytes(_width(spec, context), _best_constants(setup)[-1].room) > MOST_WORKSPACE:
            return f"one token's scores on a context of {context} pass {MOST_WORKSPACE} bytes"
        return unreadable(setup)

    def __init__(self, setup: Setup[hal.Indexer]) -> None:
        super().__init__(setup)
        limits, self._best_sizes = setup.limits, _best_constants(setup)
        self.host_past = not setup.device_lengths
        short = setup.role == "short"
        self._most_new = sorted({1, limits.short}) if short else [limits.tokens]
        tokens = min(limits.tokens, limits.rows * self._most_new[-1])
        each = _token_bytes(_width(self.spec, limits.context), self._best_sizes[-1].room)
        self._room = min(tokens * each, MOST_WORKSPACE)  # bytes
        self._scratch = Scratch(all=((self._room // 4,), torch.float32))
        self.workspace = self._scratch.bytes

    def bind(self, caches: Sequence[Cache]) -> None:
        spec, parts = self.spec, self.setup.parts
        scales = [cache["scales"] for cache in caches if "scales" in cache]
        floats = Strided(pointer(torch.float32), Type("i32", ROUNDED_TO))
        types = {
            "q": Tokens(*view_type(self.setup.dtype, spec.head_dim, 2)),
            "weights": HEAD_FLOATS,
            "k": Keys(*view_type(parts["k"].dtype, spec.head_dim, 2, (c["k"] for c in caches))),
            "k_scales": Strided(*view_type(torch.float32, parts["k"].shape[0], 1, scales)),
            "scores": floats,
            "rows": ROWS,
            "wave": Wave(INT, INT),
        }
        dense = all(cache["k"].stride(1) == spec.head_dim for cache in caches)
        self._scorers = []
        for most in self._most_new:
            sizes = _score_constants(self.setup, most, dense)
            assert sizes is not None
            program = self.compile(scores.score_entries, sizes, **types)
            resident = program.resident(self.machine) * self.machine.processors
            self._scorers.append(Scorer(program, sizes.tokens, resident))
        types |= {
            "out": Strided(*view_type(torch.int32, spec.top_k, 1)),
            "scratch": pointer(torch.float32),
            "width": Type("i32", ROUNDED_TO),
        }
        self._keepers = [self.compile(best.keep_best, x, **types) for x in self._best_sizes]
        self._bound = by_cache(
            caches, lambda c: (view(c["k"]), view(c["scales"]) if scales else (self.nothing, 0))
        )

    def plan(self, rows: Rows) -> Plan:
        context = self.setup.limits.context
        if self.host_past and not rows.bucket:
            context = int((rows.past + rows.new).max(initial=0))
        width = _width(self.spec, context)
        scorer = self._scorers[0 if rows.max_new == 1 else -1]
        most = self._room // _token_bytes(width, self._best_sizes[-1].room)
        total = max(1, min(rows.tokens, rows.count * rows.max_new))
        wave = cdiv(total, cdiv(total, most))
        launches = []
        for first in range(0, total, wave):
            tokens = min(wave, total - first)
            count = min(tokens, tokens // scorer.tokens + rows.count)  # of tiles, at most
            cuts = max(1, min(_cuts(count, scorer.resident), count * width // ROUNDED_TO))
            launches.append(Launch(first, tokens, count + cuts, cuts))
        keep_best = self._keepers[0 if width <= self._best_sizes[0].few else -1]
        return Plan(rows.table, scorer, keep_best, width, launches)

    def run(self, plan: Plan, call: SelectCall, cache: Cache, workspace: Tensor) -> None:
        inputs = view(call.q), self.floats(call.weights), *self._bound[id(cache)]
        scratch = self._scratch.views(workspace)["all"]
        found = scratch, plan.width
        for first, tokens, programs, cuts in plan.launches:
            # Also where it has nothing to score: the next reads the rows before it waits for this.
            plan.scorer.program(programs, *inputs, found, plan.table, (first, tokens), cuts)
            plan.keep_best(tokens, view(call.out), scratch, plan.width, plan.table, first)
