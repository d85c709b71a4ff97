"""A lone decode row is cut into more pieces than `combine` takes at a time."""

import pytest
import torch
from hal_drivers.machine import SHARED, Machine

import hal

SPEC = hal.Attention(2, 1, 16)
KEYS = 10_000


@pytest.mark.parametrize("highest", [0, KEYS - 1])
def test_every_piece_counts_wherever_the_highest_score_lies(highest):
    driver = hal.select("cuda", device=None if torch.cuda.is_available() else "cpu")
    if driver.emulated:
        driver.machine = Machine("sm_90", 132, SHARED["sm_90"])
    options = {"dtype": torch.float16, "num_pages": KEYS // 16, "kernels": ["triton-*"]}
    runtime = driver.open({"a": SPEC}, hal.Limits(rows=1, tokens=1, context=KEYS), **options)
    torch.manual_seed(0)
    q, k, v = (torch.randn(KEYS, heads, 16, device=driver.device).half() for heads in (2, 1, 1))
    query = q[-1, 0]
    k[highest] = query * 9 / (SPEC.softmax_scale * query.dot(query))  # about as much as all others
    runtime.write("a", k, v, range(KEYS))
    step = runtime.plan(hal.Batch([KEYS - 1], [1], [range(KEYS // 16)]))
    out, lse = step.attention("a", q[-1:], None, None, return_lse=True)

    scratch = runtime._context.layer_sets["a"].choice.kernels["short"]._scratch
    pieces = scratch.views(runtime._planner.workspace)["cuts"][0, 0]
    assert pieces > 32
    want, want_lse = SPEC.reference(q[-1:], k, v)
    torch.testing.assert_close(out.double().cpu(), want.cpu(), atol=5e-4, rtol=2e-3)
    torch.testing.assert_close(lse.double().cpu(), want_lse.cpu(), atol=1e-4, rtol=0)
