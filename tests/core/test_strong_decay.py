"""Weak decays keep their digits after a burst of strong ones, in every kernel of the scans."""

import pytest
import torch

import hal

TOKENS = 64


@pytest.mark.parametrize(
    "piece", [TOKENS, 24, 8, 1], ids=["prefill", "resumed", "verify", "decode"]
)
def test_float32_mamba2_is_as_exact_as_on_calm_inputs(driver, piece):
    torch.manual_seed(0)
    spec, limits = hal.Mamba2(1, 16, 16, 1), hal.Limits(1, TOKENS, TOKENS, drafts=7)
    x, B, C = torch.rand(3, TOKENS, 1, 16)  # positive, so that no sum cancels
    A = torch.tensor([-16.0])
    dt = torch.where(torch.arange(TOKENS) % 32 < 20, 8.0, -4.0)[:, None]
    expected, _ = spec.reference(x, dt, A, B, C)

    runtime = driver.open({"layer": spec}, limits, dtype=torch.float32, num_slots=1)
    x, dt, A, B, C = (tensor.to(driver.device) for tensor in (x, dt, A, B, C))
    found = []
    for past in range(0, TOKENS, piece):
        new = slice(past, past + piece)
        step = runtime.plan(hal.Batch([past], [len(x[new])], slots=[0]))
        found.append(step.mamba2("layer", x[new], dt[new], A, B[new], C[new]).cpu())
    errors = (torch.cat(found) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2e-6
