"""Windows and chunks, and the traps that the operator sets for them."""

import random
from dataclasses import replace

import pytest
import torch
from hal_drivers.ascend import window as window_module
from hal_drivers.ascend.fused import Fused
from hal_drivers.ascend.graphs import Lengths

import hal
from hal.conformance.cases.graphs import DECODE, VERIFY, Replay
from hal.conformance.harness import LIMITS, PAD, Row
from hal.conformance.harness.layers import Paged

SPEC = hal.Attention(heads=2, kv_heads=1, head_dim=16)
LONG = replace(LIMITS, context=1400)
MASKS = {
    "window-1": replace(SPEC, window=1),
    "window-127": replace(SPEC, window=127),
    "window-128": replace(SPEC, window=128, sinks=True),
    "window-129": hal.Attention(2, 1, 192, value_dim=128, window=129),
    "window-300": replace(SPEC, window=300),
    "window-past-the-context": replace(SPEC, window=2**31 - 1),
    "chunk-128": replace(SPEC, chunk=128),
    "chunk-384": replace(SPEC, chunk=384, sinks=True),
}


@pytest.mark.parametrize("name", MASKS)
def test_rows_that_start_around_the_ends_of_blocks(open_rig, name):
    """An import leaves NaN in every cell that the next token does not reach."""
    spec, pick = MASKS[name], random.Random(name).choice
    rig = open_rig(
        layers={name: Paged(spec)},
        limits=LONG,
        page_size=pick([128, 256]),
        num_pages=96,
        fallbacks=False,
    )
    decode, verify = Replay(rig, DECODE), Replay(rig, VERIFY)
    edge = 256 + min(spec.reach, 384)  # the past at which a window starts just inside a block
    pasts = edge - 3, edge - 1, edge, 381, 383
    rig.run(*(Row(rig.imagine(past), pick([1, 4, 5, 70])) for past in pasts))
    a, b, c = (rig.imagine(past) for past in (edge - 4, 381, 126))
    verify(Row(a, 4, drafts=3), Row(b, 4), Row(c, 4))
    decode(Row(a.withdraw(2), 1), PAD, Row(rig.sequence(), 1))
    verify(Row(a, 3), Row(b, 1), PAD)
    rig.run(Row(a, 1), Row(b, 1), lse=False)
    rig.run(Row(c, 290), Row(rig.sequence(), 140))


def test_an_edge_with_more_requests_than_a_call_takes(open_rig, calls, monkeypatch):
    monkeypatch.setattr(window_module, "MOST_REQUESTS", 5)
    rig = open_rig(layers={"window": Paged(MASKS["window-300"])})
    a, b, verify = rig.imagine(310), rig.imagine(420), Replay(rig, VERIFY)
    calls.clear()
    rig.run(Row(a, 9), Row(b, 12))  # 9 and 7 of these queries see the edge
    assert calls["npu_fused_infer_attention_score_v2"] == 1 + 4
    verify(Row(b, 4), Row(a, 3))


@pytest.fixture
def attend(driver, calls):
    """The emulated operator with a window of 4, for the last of 20 keys."""

    def attend(q, values):
        k, table = torch.zeros(1, 128, 16, dtype=torch.bfloat16), torch.zeros(1, 1).int()
        v = values.to(k.dtype)[None, :, None].expand_as(k)
        fused, lengths = Fused(driver, 1, 16, scale=1.0), Lengths([1], [20])
        found = fused(
            q.to(k.dtype), k, v, lengths, causal=True, lse=False, window=4, block_table=table
        )
        return found.out.flatten()[0].item()

    return attend


def test_the_emulation_lets_a_nan_behind_the_window_through(attend):
    values, packed = torch.arange(128.0), torch.ones(1, 1, 16)
    values[20:] = torch.nan
    assert attend(packed, values) == (16 + 17 + 18 + 19) / 4
    values[3] = torch.nan
    assert attend(packed, values) == pytest.approx(torch.nan, nan_ok=True)


def test_the_emulation_drops_the_window_of_a_lone_batched_query(attend):
    assert attend(torch.ones(1, 1, 1, 16), torch.arange(128.0)) == sum(range(20)) / 20
