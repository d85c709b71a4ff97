"""What FlashInfer compiles: its planners, with their sizes, and its launches.

Releases 0.7.6.post1 and 0.7.8 have the same source for all that is modelled here.

A planner leaves its schedule in the wrapper's integer buffer, and returns what the host keeps for
the launch. A graph freezes the latter, so a launch checks that it is still the schedule's.
"""

import itertools
import math

import torch
from hal_drivers.machine import EMULATED_PROCESSORS

from hal.conformance.harness import poison

from .device import assert_32_bit, assert_ints, assert_vectors, attend, launch, tokens_of

LN2 = math.log(2)
SCHEDULES = {}  # by the address of the integer buffer


def _keep(ints, size, launched, *tables):
    assert_ints(*tables)
    assert ints.nbytes >= size, "the planner's integer buffer is too small"
    SCHEDULES[ints.data_ptr()] = launched, [table.tolist() for table in tables]
    return launched


def _kept(ints, launched):
    planned, tables = SCHEDULES[ints.data_ptr()]
    assert planned == launched, "the grid or the tiles are not those of the latest plan"
    return tables


def _tile(pairs, value):
    return 128 if pairs > 64 and value < 256 else 64 if pairs > 16 else 16


def store(out, lse, tokens, result, base):
    """A request without keys gets what hal must not rely on."""
    out[tokens], logarithms = result
    out[tokens][logarithms.isneginf()] = torch.nan
    if lse is not None:
        lse[tokens] = logarithms.nan_to_num(torch.nan, neginf=torch.nan) / base


class Prefill:
    def __init__(self, generator, backend, q, kv, o, index, key, value, rotary, window, cap, *more):
        assert q == o and q in (torch.bfloat16, torch.float16) and index == torch.int32
        assert kv == q or (backend == "fa2" and kv.itemsize == 1 and key % 128 == 0)
        assert (key, value) in [(64, 64), (128, 128), (256, 256), (192, 128)]
        assert not rotary and not any(more)
        self.hopper, self.window, self.cap = backend == "fa3", window, cap
        self.any_strides = "independent" in generator

    def plan(
        self, scratch, ints, pinned, by_query, listed, lengths, tokens, count, heads, kv_heads,
        page, graph, key, value, causal, window_left, *more,
    ):  # fmt: skip
        assert pinned.nbytes >= ints.nbytes and count == len(by_query) - 1
        new, group = by_query.diff().tolist(), heads // kv_heads
        assert min(new) >= 0 and sum(new) <= tokens
        if self.hopper:
            assert not graph
            works = heads * sum(-(-n // (192 if value == 64 else 128)) for n in new)
            size = 7 * (4 * works + 16) + 4 * (EMULATED_PROCESSORS + 1)
            return _keep(ints, size, [works], by_query, listed)
        assert more == (-1, False, 0, 0, False)
        most = 2 * EMULATED_PROCESSORS // kv_heads
        assert not graph or tokens >= count - 1
        tile = _tile((tokens - count + 1) * group if graph else sum(new) * group // count, value)
        tiles = sum(-(-n * group // tile) for n in new)
        # Without a graph, keys are split only while that makes at most `most` tiles.
        grid = max(most, -(-tokens * group // tile) + count - 1 if graph else tiles)
        if graph or tiles < most:
            partial = heads * -(-grid * tile // group) * (value + 1) * 4 + 16
            assert scratch.nbytes >= partial, "the planner's scratch is too small"
        size = 13 * grid + 4 * (count + tokens + 4) + 8 * 16
        return _keep(ints, size, [grid, tile, tokens, count], by_query, listed)

    def _options(self, scratch, q, out, lse, mask, layout, window_left, more):
        poison(scratch)
        if self.hopper:
            *absent, cap, scale, v_scale, items = more
            assert v_scale == 1
        else:
            custom, custom_bounds, _alibi, *absent, cap, scale, _, _, items = more
            absent += custom, custom_bounds
            assert_32_bit(q, out)
            assert out.is_contiguous(), "it is not given out's strides"
        assert all(x is None for x in absent) and not items and layout == 0 and mask in (0, 1)
        assert (window_left >= 0, cap > 0) == (self.window, self.cap)
        assert lse is None or (lse.shape == q.shape[:2] and lse.is_contiguous())
        return scale, mask == 1, window_left, cap

    @launch
    def ragged_run(
        self, scratch, ints, launched, q, k, v, by_query, by_key, out, lse, mask, layout,
        window_left, pdl, *more,
    ):  # fmt: skip
        options = self._options(scratch, q, out, lse, mask, layout, window_left, more)
        assert _kept(ints, launched) == [by_query.tolist(), by_key.tolist()]
        assert_vectors(q, k, v, out)
        if not self.hopper:
            assert_32_bit(k, v)
        for tokens, keys in zip(slices(by_query), slices(by_key)):
            beyond = v[keys.stop :][: (keys.start - keys.stop) % 128 * self.hopper]
            store(out, lse, tokens, attend(q[tokens], k[keys], v[keys], *options, beyond), LN2)

    @launch
    def paged_run(
        self, scratch, ints, launched, q, k, v, by_query, listed, pages, in_last, out, lse, mask,
        layout, window_left, pdl, *more,
    ):  # fmt: skip
        options = self._options(scratch, q, out, lse, mask, layout, window_left, more)
        assert _kept(ints, launched) == [by_query.tolist(), listed.tolist()]
        assert_vectors(q, k, v, out)
        assert_ints(pages, in_last)
        assert self.any_strides or k.stride() == v.stride()
        assert max(*k.stride(), *v.stride()) < 2**32
        for tokens, own, last in zip(slices(by_query), slices(listed), in_last.tolist()):
            length = (len(pages[own]) - 1) * k.shape[1] + last if len(pages[own]) else 0
            assert not length or 0 < last <= k.shape[1]
            first = max(length - len(q[tokens]) - window_left, 0) if self.window else 0
            first -= first % 128 * self.hopper
            keys, values = (tokens_of(x, pages[own], first, length) for x in (k, v))
            store(out, lse, tokens, attend(q[tokens], keys, values, *options), LN2)


class Latent:
    def __init__(self, generator, backend, q, kv, o, index, latent, rope, profiler):
        assert q == kv == o and index == torch.int32 and (latent, rope) == (512, 64)

    def plan(self, scratch, ints, pinned, by_query, listed, lengths, heads, value, causal):
        cluster = 2 if int(by_query[-1]) * heads // len(lengths) > 64 else 1
        assert not causal or 64 * cluster % heads == 0, "a tile would miss a key"
        grid = [cluster, EMULATED_PROCESSORS // cluster]
        return _keep(ints, 10 * 4 * 16384, grid, by_query, listed, lengths)

    @launch
    def run(
        self, scratch, ints, launched, q, q_rope, latent, rope, pages, out, lse, mask, heads, page,
        scale, base_e, *more,
    ):  # fmt: skip
        poison(scratch)
        by_query, listed, lengths = map(torch.tensor, _kept(ints, launched))
        assert_vectors(q, q_rope, latent, rope, out)
        assert_32_bit(q, q_rope, out, latent[0], rope[0])
        assert max(latent.stride(0), rope.stride(0)) < 2**32 and more == (1.0, 1.0, None)
        for tokens, own, length in zip(slices(by_query), slices(listed), lengths.tolist()):
            v, tail = (tokens_of(x, pages[own], 0, length)[:, None] for x in (latent, rope))
            joined = torch.cat([q[tokens], q_rope[tokens]], -1), torch.cat([v, tail], -1)
            store(out, lse, tokens, attend(*joined, v, scale, mask == 1), 1 if base_e else LN2)


def slices(bounds):
    return [slice(*pair) for pair in itertools.pairwise(bounds.tolist())]
