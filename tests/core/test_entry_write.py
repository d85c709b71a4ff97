"""The Triton kernel that stores entries leaves the very bytes that the plain-torch one does."""

import pytest
import torch

import hal
from hal.plugins import Write

BF16, FN, FNUZ = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz
LIMITS = hal.Limits(rows=1, tokens=64, context=64)


def packed(head_dim, rope_dim, scale_block, stored=FN, ratio=1):
    return hal.SparseAttention(
        2,
        1,
        head_dim,
        shared_kv=True,
        cache_dtype=stored,
        rope_dim=rope_dim,
        scale_block=scale_block,
        ratio=ratio,
    )


SPECS = {
    "grouped": hal.SparseAttention(6, 3, 24, value_dim=10, ratio=4),
    "shared": hal.SparseAttention(2, 1, 1100, shared_kv=True),
    "deepseek": packed(576, 64, 128),
    "padded": packed(41, 5, 12, FNUZ, ratio=2),
    "no-rope": packed(32, 0, 32),
    "index": hal.Indexer(2, 20, 4, ratio=4),
    "index-fp8": hal.Indexer(2, 128, 4, cache_dtype=FN),
    "index-fnuz": hal.Indexer(2, 20, 4, ratio=16, cache_dtype=FNUZ),
    "compressor": hal.Compressor(12, 4, overlap=True),
    "mean": hal.Compressor(12, 4, gated=False),
}


@pytest.fixture
def gpu():
    ready = [s.name for s in hal.drivers() if s.available and s.name in ("cuda", "rocm")]
    return hal.select(ready[0]) if ready else hal.select("cuda", device="cpu")


def stored(driver, kernel, spec, values, locations):
    """The cache's bytes, which begin as 0xA5."""
    dtype = next(iter(values.values())).dtype
    options = {"dtype": dtype, "num_pages": 40, "page_size": 16, "kernels": [kernel, "torch-*"]}
    runtime = driver.open({"layer": spec}, LIMITS, **options)
    cache, write = runtime.caches["layer"], runtime._context.layer_sets["layer"].write
    assert write.name == kernel
    for part in cache.values():
        part.view(torch.uint8).fill_(0xA5)
    values = {name: x.to(driver.device) for name, x in values.items()}
    call = Write(values, dict.fromkeys(values), locations.to(driver.device), dense=False)
    write.run(None, call, runtime._context.layers["layer"].cache, runtime.workspace)
    return {name: part.view(torch.uint8).cpu() for name, part in cache.items()}


def assert_same_bytes(gpu, spec, values, locations):
    found = stored(gpu, "triton-entry-write", spec, values, locations)
    expected = stored(hal.select("cpu"), "torch-entry-write", spec, values, locations)
    assert any((part != 0xA5).any() for part in expected.values())
    for name, part in expected.items():
        assert torch.equal(found[name], part), name


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_only_tokens_that_end_a_group_are_stored(gpu, spec, dtype):
    torch.manual_seed(0)
    locations = torch.cat([torch.randperm(640)[:60], torch.tensor([-1, 640, 655, 2**31 - 1])]).int()
    values = {
        name: (torch.randn(*shape, 64) * torch.logspace(-8, 4, 64)).movedim(-1, 0).contiguous()
        for name, shape in spec.vectors().items()
    }
    assert_same_bytes(gpu, spec, {name: x.to(dtype) for name, x in values.items()}, locations)


@pytest.mark.parametrize("stored_as", [FN, FNUZ], ids=str)
def test_every_bfloat16_rounds_alike_at_any_scale(gpu, stored_as):
    """Ties, subnormals, zeros of both signs, the edges of scales, and what is not finite."""
    every = torch.arange(-(2**15), 2**15).short().view(BF16)
    every = every.masked_fill(every.isnan(), torch.nan)  # a NaN's sign is the device's own
    most = torch.finfo(stored_as).max
    in_range = every[(every.abs() <= most) & ((every.abs() > 2**-13) | (every == 0))]
    in_range = torch.nn.functional.pad(in_range, (0, -len(in_range) % 127)).view(-1, 127)
    edges = torch.tensor([most, most + 2, most - 2, 2**-126, 2**-133, 0, torch.inf, 3e38])
    blocks = torch.cat(
        [
            every.view(-1, 128),
            torch.nn.functional.pad(in_range, (0, 1), value=most),
            (edges[:, None] * torch.linspace(0.01, 1, 128)).to(BF16),
        ]
    )
    spec = hal.Indexer(1, 128, 1, cache_dtype=stored_as)
    assert_same_bytes(gpu, spec, {"k": blocks}, torch.arange(len(blocks)).int())
