"""A float32 checkpoint in two planes: it loses no bit, and reading one plane does not drift."""

import pytest
import torch
from hal_drivers.planes import PLANES, joined, split

import hal

SPECS = {
    "mamba2": hal.Mamba2(1, 16, 16, 1),
    "linear": hal.LinearAttention(1, 16, 16),
    "delta": hal.GatedDelta(1, 1, 16, 16),
}
LIMITS = hal.Limits(rows=1, tokens=32, context=256, drafts=3)
BF16 = torch.bfloat16


@pytest.fixture
def gpu():
    """On the device where there is one, and emulated otherwise."""
    ready = [s.name for s in hal.drivers() if s.available and s.name in ("cuda", "rocm")]
    return hal.select(ready[0]) if ready else hal.select("cuda", device="cpu")


def error(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.norm())


def with_state(driver, spec, state, **options):
    """A runtime whose slot 0 has this state after one token."""
    runtime = driver.open({"layer": spec}, LIMITS, dtype=BF16, num_slots=1, **options)
    parts = runtime.caches["layer"]
    parts[PLANES].copy_(split(state))
    parts["position"].fill_(1)
    parts["span"].fill_(1 << hal.plugins.DRAFT_BITS)
    return runtime


def test_planes_hold_every_bit_and_the_first_is_the_nearest_bfloat16():
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (256, 256), generator=generator).int()
    edges = [0, -(2**31), 0x7FFF, 0x8000, 0x3F7FFFFF, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, -1]
    bits[0, : len(edges)] = torch.tensor(edges)
    state = bits.view(torch.float32)
    planes, nan = split(state), state.isnan()
    assert torch.equal(joined(planes).view(torch.int32)[~nan], bits[~nan])
    assert torch.equal(joined(planes).isnan(), nan)
    first, tie = planes[0].view(BF16), bits & 0xFFFF == 0x8000
    assert torch.equal(first.isnan(), nan)
    assert torch.equal(first[~nan & ~tie], state.to(BF16)[~nan & ~tie])


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_only_a_bfloat16_model_has_planes_and_they_take_no_more_memory(gpu, spec):
    own, standard = gpu.layout(spec, LIMITS, BF16), hal.Driver.layout(gpu, spec, LIMITS, BF16)
    assert own.pop(PLANES).bytes == standard.pop("state").bytes
    assert own == standard
    for dtype in torch.float16, torch.float32:
        assert "state" in gpu.layout(spec, LIMITS, dtype)
    assert "state" in gpu.layout(spec, hal.Limits(1, 64, 64, drafts=40), BF16)  # left to torch


@pytest.mark.parametrize("kernels", [["triton-*"], ["torch-*"]], ids=["own", "converted"])
@pytest.mark.parametrize("name", SPECS)
def test_tokens_that_add_nothing_leave_every_bit_of_the_state(gpu, name, kernels):
    """Through decode, verify, their folds, prefill and export."""
    torch.manual_seed(0)
    state = torch.randn(1, 16, 16)
    runtime, past = with_state(gpu, SPECS[name], state, kernels=kernels), 1
    for new in 4, 4, 4, 1, 4, 4, 4, 4, 20:
        step = runtime.plan(hal.Batch([past], [new], slots=[0]))
        x, zero = torch.ones(new, 1, 16, dtype=BF16, device=gpu.device), torch.zeros(new, 1)
        zero = zero.to(gpu.device)
        if name == "mamba2":
            step.mamba2("layer", x * 0, zero, zero[0], x, x)
        elif name == "linear":
            step.linear_attention("layer", x, x, x * 0, zero[0])
        else:
            step.gated_delta("layer", x, x, x, zero, zero)
        past += new
    assert torch.equal(runtime.export_sequence(past, slot=0)["layer/state"].cpu(), state)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("new", [1, 4], ids=["decode", "verify"])
def test_a_reflecting_delta_rule_takes_nothing_from_the_rounding(gpu, new, per_channel):
    """With β = 2 and no decay nothing damps an error, so the first plane's would pile up."""
    torch.manual_seed(0)
    spec, length = hal.GatedDelta(1, 1, 16, 16, per_channel), 32
    state, (q, k, v) = torch.randn(1, 16, 16), torch.randn(3, length, 1, 16).to(BF16)
    inputs = q, k, v * 0, torch.zeros(length, 1, *[16] * per_channel), torch.full((length, 1), 2.0)
    runtime = with_state(gpu, spec, state)
    for at in range(0, length, new):
        step = runtime.plan(hal.Batch([1 + at], [new], slots=[0]))
        step.gated_delta("layer", *(x[at : at + new].to(gpu.device) for x in inputs))
    found = runtime.export_sequence(1 + length, slot=0)["layer/state"]
    # The first plane alone is off by 1.7e-3. Channels' own decays fold in TF32.
    assert error(found, spec.reference(*inputs, state=state)[1]) < (1e-3 if per_channel else 1e-4)


def test_a_state_that_is_nan_stays_so_in_the_first_plane(gpu):
    runtime = gpu.open({"layer": SPECS["linear"]}, LIMITS, dtype=BF16, num_slots=1)
    x = torch.ones(1, 1, 16, dtype=BF16, device=gpu.device)
    slopes = torch.full((1,), -1, dtype=torch.int32, device=gpu.device).view(torch.float32)
    runtime.plan(hal.Batch([0], [1], slots=[0])).linear_attention("layer", x, x, x, slopes)
    step = runtime.plan(hal.Batch([1], [1], slots=[0]))
    assert step.linear_attention("layer", x, x, x, torch.zeros_like(slopes)).isnan().all()
