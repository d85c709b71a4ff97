"""Many steps in a row, and very uneven or very long rows."""

import importlib
import random
import sys
from collections.abc import Iterator

import torch

import hal
from hal.conformance.case import case, each
from hal.conformance.cases.graphs import Replay
from hal.conformance.cases.stalls import SERVED, waits_forbidden
from hal.conformance.harness import (
    CACHED,
    LIMITS,
    PAD,
    PAGED,
    Rig,
    Row,
    Sequence,
    assert_close,
    assert_same_bits,
)
from hal.conformance.trial import Trial

BUCKET = hal.Bucket(rows=6, tokens=24, max_new=4)


@case()
@each("name", [*PAGED, "window", "attention-odd", "indexer", "sparse-compressed"])
def a_skewed_batch_of_short_rows(trial: Trial, name: str) -> None:
    """A kernel that shares keys evenly cuts the long row often, and gives others several rows."""
    rig = trial.open(name, num_pages=64)
    a, b, c, d, e = (rig.imagine(length) for length in (3, 444, 63, 1, 129))
    rig.run(Row(a, 1), Row(b, 3), PAD, Row(c, 1), Row(rig.sequence(), 2), Row(d, 4), Row(e, 1))
    rig.run(Row(b, 1))


@case()
@each("name", ["attention", "attention-odd"])
def a_few_new_tokens_on_a_long_context(trial: Trial, name: str) -> None:
    """Too few to fill a device, so a prefill kernel may split their keys."""
    rig = trial.open(name, limits=hal.Limits(2, 64, 2048), num_pages=96)
    long = rig.imagine(1019)
    rig.run(Row(long, 9))
    rig.run(Row(rig.sequence(), 5), Row(long, 2))
    rig.run(Row(long, 40))


@case(slow=True)
@each("name", ["attention"])
def hundreds_of_short_rows(trial: Trial, name: str) -> None:
    """They are all padding but a few, unless a device is there to run them."""
    rig = trial.open(name, limits=hal.Limits(300, 300, 448), num_pages=340)
    crowded = trial.driver.device.type != "cpu"
    rows = [Row(rig.sequence(), 1) for _ in range(260 if crowded else 3)]
    rig.run(*rows, Row(rig.imagine(300), 1), spare=299 - len(rows), bucket=hal.Bucket(300, 300, 1))


def short_rows(sequences: list[Sequence], rng: random.Random) -> list[Row]:
    rows = [PAD] * rng.randint(0, 2)
    for sequence in rng.sample(sequences, rng.randint(1, BUCKET.rows - len(rows))):
        sequence.withdraw(rng.randint(0, sequence.length - sequence.settled))
        new = rng.randint(1, BUCKET.max_new)
        rows.append(Row(sequence, new, drafts=rng.randint(0, new - 1)))
    rng.shuffle(rows)
    return rows


@case(slow=True)
@each("name", [*CACHED, "window"])
def a_graph_repeats_eager_steps_bit_for_bit(trial: Trial, name: str) -> None:
    """200 steps on a device. The eager ones are held to the reference now and then."""
    replayed, eager = (trial.open(name, num_pages=240) for _ in range(2))
    graph = Replay(replayed, BUCKET)
    crowds = [[rig.sequence(n) for n in (0, 0, 1, 5, 16, 33, 0, 0)] for rig in (replayed, eager)]
    steps = 3 if trial.driver.device.type == "cpu" else 200
    for number in range(steps):
        ours, theirs = (short_rows(crowd, random.Random(number)) for crowd in crowds)
        spare = BUCKET.tokens - sum(row.new for row in ours)
        got = graph.run(replayed.prepare(*ours, spare=spare))
        work = eager.prepare(*theirs, spare=spare)
        want = eager.forward(eager.plan(work.batch, bucket=BUCKET), work.inputs)
        assert_same_bits(got, want, f"step {number}")
        if number % 25 == 0 or number == steps - 1:
            eager.verify(work, want)


def random_batches(rig: Rig, count: int) -> Iterator[hal.Batch]:
    """Legal ones, of any mix of lengths. Row r keeps slot r and its own pages throughout."""
    rng, pasts = random.Random(0), [0] * LIMITS.rows
    paged = {name: pool.page_size for name, pool in rig.pools.items() if pool.page_size}
    widths = {name: -(-LIMITS.context // size) for name, size in paged.items()}
    for _ in range(count):
        rows = rng.sample(range(LIMITS.rows), rng.randint(1, LIMITS.rows))
        most = rng.choice([1, LIMITS.short, LIMITS.tokens // len(rows)])
        new = [rng.choice([0, 1, most, rng.randint(1, most)]) for _ in rows]
        past = [pasts[row] * (pasts[row] + n <= LIMITS.context) for row, n in zip(rows, new)]
        drafts = [rng.randint(0, min(n, LIMITS.drafts)) for n in new]
        pages = {g: [range(row * n, (row + 1) * n) for row in rows] for g, n in widths.items()}
        yield hal.Batch(past, new, pages, rows, drafts=drafts)
        for row, before, n, withdrawn in zip(rows, past, new, drafts):
            pasts[row] = before + n - rng.randint(0, withdrawn) if n else pasts[row]


@case(on_device=True, fresh=True)
def random_batches_neither_compile_nor_wait(trial: Trial) -> None:
    rig = trial.open(*SERVED, num_pages=LIMITS.rows * LIMITS.context // 8)
    inputs = rig.prepare(Row(rig.sequence(), LIMITS.tokens)).inputs
    inputs["sparse"]["indices"].fill_(-1)  # the only ones that are legal at every position
    compiled: list[str] = []
    if "triton" in sys.modules:
        knobs = importlib.import_module("triton.knobs")
        knobs.compilation.listener = lambda *, src, **_: compiled.append(src.name)
    with waits_forbidden():
        for batch in random_batches(rig, 500):
            outputs = rig.forward(rig.runtime.plan(batch), inputs)
    assert compiled == []
    assert all(out.isfinite().all() for out, _ in outputs.values())


@case(on_device=True)
def mla_prefill_on_131072_cached_tokens_takes_under_2_gib(trial: Trial) -> None:
    """Counts the workspace, and all that the call allocates beside it."""
    past, new, heads, device = 131072, 2048, 128, trial.driver.device
    spec = hal.LatentAttention(heads, latent_dim=512, nope_dim=128, rope_dim=64, value_dim=128)
    module, generator = torch.get_device_module(device), torch.Generator(device).manual_seed(0)

    def normal(*shape: int, deviation: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=generator, device=device) * deviation).to(trial.dtype)

    with trial.whole_device():
        pages = (past + new) // 64
        limits = hal.Limits(1, new, past + new)
        runtime = trial.runtime({"mla": spec}, limits, page_size=64, num_pages=pages)
        q_nope, q_rope = normal(new, heads, 128), normal(new, heads, 64)
        latent, rope = normal(past + new, 512), normal(past + new, 64)
        w_uk, w_uv = (normal(heads, 128, 512, deviation=512**-0.5) for _ in range(2))
        runtime.write("mla", latent[:past], rope[:past], torch.arange(past, device=device))
        step, out = runtime.plan(hal.Batch([past], [new], [range(pages)])), torch.empty_like(q_nope)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        step.latent_attention(
            "mla", q_nope, q_rope, latent[past:], rope[past:], w_uk, w_uv, out=out
        )
        used = len(runtime.workspace) + module.max_memory_allocated(device) - before
        assert used <= 2**31, f"it took {used} bytes"
        some = slice(None, None, heads - 1)
        queries = q_nope[-8:, some], q_rope[-8:, some]
        want, _ = spec.reference(*queries, latent, rope, w_uk[some], w_uv[some])
        assert_close(out[-8:, some], want, trial.dtype)


@case(slow=True, one_dtype=True)
def a_narrow_state_keeps_what_single_tokens_add(trial: Trial) -> None:
    """Past 256, adding 1 does not change a bfloat16."""
    spec, steps = hal.LinearAttention(1, 16, 16, scale=1.0, state_dtype=torch.bfloat16), 60
    device, limits = trial.driver.device, hal.Limits(1, 256, 512)
    runtime = trial.driver.open({"a": spec}, limits, dtype=torch.float32, num_slots=1)
    ones, slopes = torch.ones(256, 1, 16, device=device), torch.zeros(1, device=device)
    for past, new in [(0, 256), *((256 + step, 1) for step in range(steps))]:
        step = runtime.plan(hal.Batch([past], [new], slots=[0]))
        y = step.linear_attention("a", ones, ones, ones, slopes)
    assert abs(float(y[0, 0, 0]) / 16 - (256 + steps)) <= 4
