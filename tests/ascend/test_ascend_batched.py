"""What the operator takes only in its batched layout: int8 caches and heads above 256."""

from dataclasses import replace

import pytest
import torch

import hal
from hal.conformance.cases.graphs import DECODE, VERIFY, Replay, bucketed
from hal.conformance.harness import LIMITS, PAD, Row
from hal.conformance.harness.layers import Paged

INT8 = hal.Attention(4, 2, 64, sinks=True, cache_dtype=torch.int8)
WIDE = hal.Attention(4, 2, 512)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", [float, torch.tensor], ids=["number", "tensor"])
def test_an_int8_cache_decodes_and_verifies_on_the_operator(open_rig, calls, half, form):
    rig = open_rig(layers={"int8": Paged(INT8, k_scale=2**-5, v_scale=2**-6)}, dtype=half)
    for name in "k_scale", "v_scale":
        rig.parameters["int8"][name] = form(rig.parameters["int8"][name])
    a, b = rig.sequence(126), rig.sequence()
    calls.clear()
    rig.run(Row(a, 4, drafts=3), Row(b, 1))
    assert calls == {"npu_scatter_pa_kv_cache": 1, "npu_fused_infer_attention_score_v2": 1}
    # The core reads a scale that is on the CPU, which an emulated capture does not allow.
    serve = Replay if form is float else bucketed
    serve(rig, VERIFY)(Row(b, 2), PAD, Row(a.withdraw(3), 4))
    serve(rig, DECODE)(Row(a, 1), Row(b, 1))
    assert "only for one query a request" in rig.runtime.explain()


def test_a_scale_keeps_the_digits_that_the_operators_own_would_lose(open_rig):
    """In bfloat16 this scale is 0.4% smaller, which would move the LSE by 0.15."""
    scale = 2**-5 * (1 + 2**-8 - 2**-14)
    rig = open_rig(layers={"int8": Paged(replace(INT8, sinks=False), scale, scale)})
    step = rig.plan(hal.Batch([0], [1], pages=[[0]]))
    q, k = (torch.full((1, heads, 64), 2.0, dtype=torch.bfloat16) for heads in (4, 2))
    _, lse = step.attention("int8", q, k * 1.25, k, k_scale=scale, v_scale=scale, return_lse=True)
    torch.testing.assert_close(lse, torch.full((1, 4), 64 * 2 * 80 * scale / 8))


def test_each_long_row_of_wide_heads_is_a_call(open_rig, calls):
    rig = open_rig(layers={"wide": Paged(WIDE)}, page_size=256, num_pages=6, fallbacks=False)
    a, b = rig.imagine(250), rig.imagine(127)
    rig.run(Row(a, 9), Row(b, 3), Row(rig.sequence(), 130), Row(rig.sequence(), 1))
    assert calls["npu_fused_infer_attention_score_v2"] == 2 + 1


@pytest.mark.parametrize(
    ("spec", "context", "reason"),
    [
        (replace(INT8, window=64), 448, "drops the window of a lone query"),
        (replace(INT8, head_dim=48), 448, "48, and must be a multiple of 32 up to 512"),
        (replace(WIDE, head_dim=528), 448, "528, and must be a multiple of 16 up to 512"),
        (replace(WIDE, heads=128), 448, "65536 elements, and the most is 65534"),
        (WIDE, 2**18 + 1, "sees at most 262144 keys"),
    ],
    ids=["window", "int8-size", "size", "width", "context"],
)
def test_what_it_does_not_take_is_declined_with_the_reason(driver, spec, context, reason):
    limits = replace(LIMITS, context=context)
    runtime = driver.open({"layer": spec}, limits, dtype=torch.bfloat16, num_pages=1)
    lines = runtime.explain().splitlines()
    assert any("ascend-batched declined" in line and reason in line for line in lines)
