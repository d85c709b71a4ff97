"""The GPU drivers' sparse attention and compressor, against float64 at awkward shapes."""

import pytest
import torch

import hal

BF16, FN, FNUZ = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz
PAGE, PAGES = 8, 64
LIMITS = hal.Limits(rows=2, tokens=256, context=PAGE * PAGES // 2, drafts=1)
TOLERANCE = {torch.float32: 1e-5, BF16: 2e-2, torch.float16: 2e-3}
# (past, new) of two rows. The first is long enough to be split, and the second begins with nothing.
STEPS = ([200, 0], [1, 5]), ([201, 5], [2, 1]), ([203, 6], [1, 0])


def shared(heads, head_dim, **fields):
    return hal.SparseAttention(heads, 1, head_dim, shared_kv=True, **fields)


SPECS = {
    "grouped": hal.SparseAttention(6, 2, 40, value_dim=12, top_k=150, sinks=True),
    "window": hal.SparseAttention(2, 2, 16, window=70),
    "many-heads": shared(72, 40, value_dim=32, top_k=5),
    "tail-in-value": shared(3, 40, value_dim=37, ratio=2),
    "record": shared(4, 48, value_dim=32, top_k=70, cache_dtype=FN, scale_block=16, rope_dim=16),
    "odd-record": shared(2, 41, ratio=4, sinks=True, cache_dtype=FNUZ, scale_block=12, rope_dim=5),
}
ON_HOPPER = {
    "v3.2": shared(128, 576, value_dim=512, top_k=700, cache_dtype=FN, rope_dim=64),
    "few-heads": shared(40, 576, value_dim=512, top_k=65, sinks=True),
    "v4": shared(64, 512, ratio=4, sinks=True, cache_dtype=FN, scale_block=64, rope_dim=64),
    "window": shared(64, 512, window=130),
}


@pytest.fixture
def gpu():
    ready = [s.name for s in hal.drivers() if s.available and s.name in ("cuda", "rocm")]
    return hal.select(ready[0]) if ready else hal.select("cuda", device="cpu")


def opened(gpu, spec, dtype, kernel, shift=0):
    """With NaN in the cache, each vector of which begins `shift` elements late."""
    options = {"dtype": dtype, "page_size": PAGE, "kernels": [f"+{kernel}", "triton-*"]}
    runtime = gpu.open({"layer": spec}, LIMITS, fallbacks=False, **options)
    parts = {}
    for name, part in gpu.layout(spec, LIMITS, dtype, PAGE).items():
        *outer, width = part.shape
        whole = torch.empty(PAGES, *outer, width + shift, dtype=part.dtype, device=gpu.device)
        whole.view(torch.uint8).fill_(0xFF)
        parts[name] = whole[..., shift:]
    runtime.bind({"layer": parts})
    runtime.workspace.fill_(0xFF)
    return runtime


def planned(runtime, past, new):
    tables = [range(1, PAGES, 2), range(PAGES - 2, -1, -2)]
    return runtime.plan(hal.Batch(past, new, tables))


def of_step(sequences, past, new, device):
    return torch.cat([x[at : at + n] for x, at, n in zip(sequences, past, new)]).to(device)


def assert_close(found, expected, dtype):
    torch.testing.assert_close(
        found.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )


def drawn_indices(spec):
    """[2, context, top_k], with repeats, padding anywhere, and a token that has nothing else."""
    visible = spec.visible(torch.arange(LIMITS.context))[:, None]
    indices = (torch.rand(2, LIMITS.context, spec.top_k) * visible).int()
    indices.masked_fill_((torch.rand(indices.shape) < 0.2) | (visible == 0), -7)
    indices[0, 201] = -(2**31)
    indices[0, 202, spec.top_k // 3 :] = -1
    return indices


def spoil(indices):
    indices[0, 200, -1], indices[1, 2, 0], indices[0, 203, 1] = 201, 2**31 - 1, 255


def attend_in_steps(gpu, spec, dtype, shift=0, spoil=None, kernel="triton-sparse"):
    torch.manual_seed(0)
    runtime = opened(gpu, spec, dtype, kernel, shift)
    shapes = {"q": (spec.heads, spec.head_dim), **spec.vectors()}
    inputs = {n: torch.randn(2, LIMITS.context, *shape).to(dtype) for n, shape in shapes.items()}
    if spec.top_k:
        inputs["indices"] = drawn_indices(spec)
        if spoil:
            spoil(inputs["indices"])
    sinks = {"sinks": torch.randn(spec.heads)} if spec.sinks else {}
    written = {name: inputs[name][0, :200] for name in spec.vectors()}
    for name, x in spec.encode(
        {n: x[spec.ratio - 1 :: spec.ratio] for n, x in written.items()}
    ).items():
        runtime.caches["layer"][name][1:50:2] = x.unflatten(0, (25, -1)).to(gpu.device)
    for past, new in STEPS:
        call = {name: of_step(x, past, new, gpu.device) for name, x in inputs.items()}
        call |= {name: x.to(gpu.device) for name, x in sinks.items()}
        out, lse = planned(runtime, past, new).sparse_attention("layer", **call, return_lse=True)
        expected = []
        for row, (at, n) in enumerate(zip(past, new)):
            own = {
                name: x[row, 0 if name in written else at : at + n] for name, x in inputs.items()
            }
            expected.append(spec.reference(**own, **sinks))
        assert_close(out, torch.cat([pair[0] for pair in expected]), dtype)
        assert_close(lse, torch.cat([pair[1] for pair in expected]), dtype)
        yield out


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_attention(gpu, spec, dtype):
    assert all(out.isfinite().all() for out in attend_in_steps(gpu, spec, dtype))


def test_records_may_begin_at_any_byte(gpu):
    assert all(out.isfinite().all() for out in attend_in_steps(gpu, SPECS["record"], BF16, shift=1))


@pytest.mark.parametrize("name", ["grouped", "many-heads"])
def test_an_unseen_index_gives_nan_to_its_token_alone(gpu, name, monkeypatch):
    monkeypatch.setattr("hal.runtime.dispatch.check_indices", lambda *_: None)  # as on a GPU
    outs = torch.cat(list(attend_in_steps(gpu, SPECS[name], BF16, spoil=spoil)))
    assert outs.isnan().flatten(1).all(1).nonzero().flatten().tolist() == [0, 3, 9]


@pytest.mark.gpu
@pytest.mark.parametrize("spec", ON_HOPPER.values(), ids=ON_HOPPER)
def test_the_hopper_kernel(gpu, spec, monkeypatch):
    kernel = "triton-sparse-hopper"
    try:
        opened(gpu, spec, BF16, kernel)
    except hal.HalError as error:
        if "it is written for" not in str(error):
            raise
        pytest.skip(str(error))
    monkeypatch.setattr("hal.runtime.dispatch.check_indices", lambda *_: None)
    assert len(list(attend_in_steps(gpu, spec, BF16, spoil=spoil, kernel=kernel))) == len(STEPS)


@pytest.mark.parametrize(
    "spec",
    [
        hal.Compressor(20, 3, overlap=True),
        hal.Compressor(70, 66),
        hal.Compressor(8, 2, gated=False, overlap=True),
    ],
    ids=["overlap", "wide", "mean"],
)
def test_compressor(gpu, spec, dtype):
    torch.manual_seed(0)
    runtime, steps = opened(gpu, spec, dtype, "triton-compressor"), [([0, 0], [spec.ratio - 1, 6])]
    steps.append(([spec.ratio - 1, 6], [2, 3]))
    inputs = {name: torch.randn(2, 80, spec.width).to(dtype) for name in spec.vectors()}
    bias = {"bias": 30 * torch.randn(spec.width, spec.ratio).T} if spec.gated else {}
    expected = [spec.reference(**{n: x[row] for n, x in inputs.items()}, **bias) for row in (0, 1)]
    for past, new in steps:
        call = {name: of_step(x, past, new, gpu.device) for name, x in inputs.items()}
        call |= {name: x.to(gpu.device) for name, x in bias.items()}
        out = planned(runtime, past, new).compress("layer", **call)
        assert_close(out, of_step(expected, past, new, "cpu"), dtype)
