"""The Triton indexer against the reference, on small integers, whose scores are exact in every
dtype. So the two must agree on each entry, ties included."""

import pytest
import torch

import hal

pytest.importorskip("triton")
from hal_drivers.triton_kernels.indexer import host

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
KERNELS = ["triton-indexer", "torch-*"]


@pytest.fixture
def gpu():
    ready = [s.name for s in hal.drivers() if s.available and s.name in ("cuda", "rocm")]
    return hal.select(ready[0]) if ready else hal.select("cuda", device="cpu")


def integers(spec, length, most=3):
    generator = torch.Generator().manual_seed(length)
    shapes = (length, spec.heads, spec.head_dim), (length, spec.head_dim), (length, spec.heads)
    return [torch.randint(-most, most + 1, shape, generator=generator).float() for shape in shapes]


def assert_selects(gpu, spec, sequences, new, dtype=BF16, page_size=16, bucket=None, **options):
    """One step with the last `new` tokens of each sequence, in memory that is otherwise NaN."""
    lengths = [len(k) for _, k, _ in sequences]
    counts = [-(-length // page_size) for length in lengths]
    pages = [x.tolist() for x in torch.randperm(sum(counts)).split(counts)]
    limits = hal.Limits(len(new) + 1, sum(new) + 3, 2 * max(lengths), drafts=3)
    options |= {"dtype": dtype, "page_size": page_size, "num_pages": sum(counts)}
    runtime = gpu.open({"index": spec}, limits, kernels=KERNELS, **options)
    assert runtime.explain().count(": triton-indexer") == 2
    cache = runtime.caches["index"]
    for memory in (*cache.values(), runtime.workspace):
        memory.view(torch.uint8).fill_(0xFF)
    for (_, k, _), table in zip(sequences, pages):
        entries = torch.arange(len(k) // spec.ratio)
        size = page_size // spec.ratio
        cells = torch.tensor(table)[entries // size], entries % size
        for name, part in spec.encode({"k": k[spec.ratio - 1 :: spec.ratio].to(dtype)}).items():
            cache[name][cells] = part.to(gpu.device)

    past = [length - count for length, count in zip(lengths, new)]
    q, weights = (torch.cat([x[i][at:] for x, at in zip(sequences, past)]) for i in (0, 2))
    expected = [spec.reference(x[0][at:], x[1], x[2][at:]) for x, at in zip(sequences, past)]
    spare = bucket.tokens - len(q) if bucket else 0
    q, weights = (torch.cat([x, x[:spare]]).to(gpu.device) for x in (q, weights))
    step = runtime.plan(hal.Batch(past, new, pages), bucket=bucket)
    found = step.select("index", q.to(dtype), None, weights)
    assert torch.equal(found[: sum(new)].cpu(), torch.cat(expected))


SHAPES = {
    "deepseek": (hal.Indexer(64, 128, 100, cache_dtype=FP8), BF16, 64),
    "widened": (hal.Indexer(3, 20, 7, cache_dtype=FP8), torch.float32, 16),
    "compressed": (hal.Indexer(4, 256, 33, ratio=4), torch.float16, 16),
    "long-pages": (hal.Indexer(16, 16, 1, ratio=2), BF16, 256),
    "odd": (hal.Indexer(5, 7, 11, ratio=3), torch.float32, 15),
    "one-head": (hal.Indexer(1, 16, 128), BF16, 1),
}


@pytest.mark.parametrize(("spec", "dtype", "page_size"), SHAPES.values(), ids=SHAPES)
def test_a_mixed_batch(gpu, spec, dtype, page_size):
    edge = spec.top_k * spec.ratio  # tokens before it need no scores
    sequences = [integers(spec, length) for length in (1300, edge + 5, 2, 300, 333)]
    assert_selects(gpu, spec, sequences, [1, 7, 2, 3, 5], dtype, page_size)


@pytest.mark.parametrize("device_lengths", [False, True])
def test_waves_that_cut_rows(gpu, monkeypatch, device_lengths):
    monkeypatch.setattr(host, "MOST_WORKSPACE", 20_000)
    spec = hal.Indexer(32, 16, 5)
    sequences = [integers(spec, length) for length in (200, 9, 500)]
    bucket = hal.Bucket(4, 23, 9) if device_lengths else None
    assert_selects(gpu, spec, sequences, [6, 9, 6], bucket=bucket, device_lengths=device_lengths)


def test_a_step_in_which_no_token_needs_scores(gpu):
    spec = hal.Indexer(2, 16, 20)
    assert_selects(gpu, spec, [integers(spec, length) for length in (20, 6)], [1, 6])


def hard_scores(length, runs=64):
    entry, noise = (
        torch.arange(length),
        torch.randn(length, generator=torch.Generator().manual_seed(0)),
    )
    sampled = torch.isin(entry // 4, torch.arange(runs) * (length // 4) // runs)
    return {
        "random": noise.abs(),
        "tied": torch.ones(length),
        "rising": entry.float(),
        "falling": (length - entry).float(),
        "zeros": -noise.abs(),
        "two-values": (noise > 2).float(),
        "every-exponent": torch.exp2((noise * 40).clamp(-120, 120)),
        "misleading-sample": noise.abs() + 10 * sampled,
        "some-nan": torch.where(noise > 2, torch.nan, noise.abs()),
        "mostly-nan": torch.where(noise > -1, torch.nan, noise.abs()),
        "infinite": torch.where(noise > 2, torch.inf, noise.abs()),
        "nan-over-infinity": torch.where(noise > 0, torch.inf, 1.0).where(noise < 2, torch.nan),
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", hard_scores(1))
@pytest.mark.parametrize(
    ("length", "top_k", "new"),
    [(801, 40, 1), (1501, 40, 1), (1101, 300, 5)],
    ids=["few", "sampled", "prefill"],
)
def test_hard_scores(gpu, name, length, top_k, new):
    """The key's first channel is the score, and one row negates it."""
    spec = hal.Indexer(1, 1, top_k)
    k = hard_scores(length)[name][:, None]
    sequences = [(torch.ones(length, 1, 1), k, torch.full((length, 1), w)) for w in (1.0, -1.0)]
    assert_selects(gpu, spec, sequences, [new, 1], torch.float32, page_size=64)


def test_the_workspace_is_bounded_whatever_the_limits(gpu):
    spec, layers = hal.Indexer(1, 16, 2048), []
    for context in 2**17 + 2048, 2**26, 2**30:
        limits = hal.Limits(rows=1, tokens=8192, context=context)
        runtime = gpu.open({"index": spec}, limits, dtype=BF16, num_pages=1, page_size=4096)
        assert runtime.workspace.numel() <= 2**29
        layers.append(runtime.explain())
    assert "long: triton-indexer" in layers[1]
    assert f"one token's scores on a context of {2**30}" in layers[2]
