"""Attention's short rows run beside its long ones, and the caller sees one stream."""

import pytest
import torch

import hal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU's streams")

SPEC = hal.Attention(8, 2, 128)
PAST, NEW = [1500, 1100], [1, 40]  # long enough for both kernels to need their scratch
DELAY = 10**8  # cycles


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("late", ["first", "second"])
def test_neither_stream_may_run_ahead_of_the_other(late, graph):
    driver, limits = hal.select("cuda"), hal.Limits(rows=2, tokens=41, context=2048)
    options = {"dtype": torch.bfloat16, "num_pages": 256, "kernels": ["triton-*"]}
    runtime = driver.open({"a": SPEC}, limits, **options)
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 2048, 12, 128, device="cuda").bfloat16().split([8, 2, 2], 2)
    for part in runtime.caches["a"].values():
        part.fill_(torch.nan)
    for row, past in enumerate(PAST):
        runtime.write("a", k[row, :past], v[row, :past], range(2048 * row, 2048 * row + past))
    spans = [(row, slice(past, past + new)) for row, (past, new) in enumerate(zip(PAST, NEW))]
    inputs = [torch.cat([x[span] for span in spans]) for x in (q, k, v)]
    layer_set, streams = runtime._context.layer_sets["a"], []
    kernel = layer_set.write if late == "first" else layer_set.choice.kernels["short"]
    run = kernel.run

    def delayed(*args):
        streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(DELAY)
        run(*args)

    def layer(step):
        return step.attention("a", *inputs, out=torch.full_like(inputs[0], torch.nan)).clone()

    kernel.run = delayed
    batch = hal.Batch(PAST, NEW, torch.arange(256).view(2, 128))
    out = (
        runtime.capture(layer, hal.Bucket(2, 41, 40))(batch)
        if graph
        else layer(runtime.plan(batch))
    )
    assert (streams[0] == torch.cuda.current_stream()) == (late == "first")
    for (row, span), got in zip(spans, out.split(NEW)):
        want, _ = SPEC.reference(q[row, span], k[row, : span.stop], v[row, : span.stop])
        torch.testing.assert_close(got.double(), want.to(got.device), atol=5e-3, rtol=1e-2)
