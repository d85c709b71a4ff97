"""A model that calls a step compiles into one graph, which serves every step."""

import random
from dataclasses import dataclass

import pytest
import torch

import hal
from hal.plugins import Arg, Call, Kernel

WIDTH, HEADS, DIM = 32, 2, 16
PAGES = 8  # of 16 tokens, for each sequence
LIMITS = hal.Limits(rows=4, tokens=64, context=16 * PAGES, drafts=1, lanes=2)
LAYERS = {
    "attention": hal.Attention(HEADS, HEADS, DIM, sinks=True),
    "fp8": hal.Attention(HEADS, HEADS, DIM, window=9, cache_dtype=torch.float8_e4m3fn),
    "reader": hal.Attention(HEADS, HEADS, DIM),
    "ragged": hal.RaggedAttention(HEADS, HEADS, DIM),
    "mla": hal.LatentAttention(HEADS, WIDTH, DIM, DIM, DIM),
    "conv": hal.CausalConv(WIDTH, 4),
    "mamba2": hal.Mamba2(HEADS, DIM, DIM, HEADS),
    "linear": hal.LinearAttention(HEADS, DIM, DIM, scale=0.1),
    "delta": hal.GatedDelta(HEADS, HEADS, DIM, DIM),
    "pool": hal.Compressor(DIM, ratio=4, overlap=True),
    "indexer": hal.Indexer(HEADS, DIM, top_k=3, ratio=4),
    "sparse": hal.SparseAttention(HEADS, 1, DIM, top_k=3, ratio=4, shared_kv=True),
}


class Hybrid(torch.nn.Module):
    def __init__(self, runtime):
        super().__init__()
        torch.manual_seed(0)
        self.runtime, self.scale = runtime, 0.25
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH + HEADS)
        self.taps = torch.nn.Parameter(torch.randn(WIDTH, 4) / 2)
        self.rates = torch.nn.Parameter(torch.rand(HEADS))
        self.up = torch.nn.Parameter(torch.randn(2, HEADS, DIM, WIDTH) / WIDTH)

    def inputs(self, x):
        *heads, gate = self.project(torch.nn.functional.rms_norm(x, [WIDTH])).split(WIDTH, 1)
        return *(part.unflatten(1, (HEADS, DIM)) for part in heads), gate

    def forward(self, step, x):
        # These take the input: a difference in rounding could move a stored key or a selection.
        y = x.unflatten(1, (HEADS, DIM))
        chosen = step.select("indexer", y, y[:, 0], y[..., 0])
        pooled = step.compress("pool", x, x)[:, None]
        x = x + step.sparse_attention("sparse", y, pooled, indices=chosen).flatten(1)
        x = x + step.attention("fp8", y, y, y, k_scale=self.scale, v_scale=0.5).flatten(1)
        q, k, v, _ = self.inputs(x)
        step.attention("attention", q, k, v, sinks=self.rates)  # only its write is used
        parts = (
            *step.attention("reader", q, return_lse=True),
            *step.ragged_attention("ragged", q, k, v, return_lse=True),
        )
        x = x + self.runtime.merge(*parts)[0].flatten(1)
        q, k, v, _ = self.inputs(x)
        x = x + step.latent_attention("mla", q, k, v.flatten(1), k[:, 0], *self.up).flatten(1)
        x = x + step.causal_conv("conv", x, self.taps)
        q, k, v, gate = self.inputs(x)
        x = x + step.mamba2("mamba2", v, gate, -self.rates, k, q, D=self.rates, z=q).flatten(1)
        q, k, v, _ = self.inputs(x)
        x = x + step.linear_attention("linear", q, k, v, self.rates, out=v).flatten(1)
        q, k, v, gate = self.inputs(x)
        raw = {"A_log": self.rates, "dt_bias": self.rates}
        return x + step.gated_delta("delta", q, k, v, gate, gate, **raw).flatten(1)


def open_hybrid(driver):
    sizes = {"page_size": 16, "num_pages": LIMITS.rows * PAGES, "shared": {"reader": "attention"}}
    return driver.open(LAYERS, LIMITS, dtype=torch.float32, **sizes)


def batches(count):
    """Prompts, decode and drafts. Each has two tokens or more: torch compiles again for one."""
    chance, lengths = random.Random(0), [0] * LIMITS.rows
    for _ in range(count):
        rows = chance.sample(range(LIMITS.rows), chance.randint(2, LIMITS.rows))
        new = [chance.choice([1, 1, 2, 5, 16]) for _ in rows]
        past = [0 if lengths[r] + n > LIMITS.context else lengths[r] for r, n in zip(rows, new)]
        drafts = [int(n == 2) for n in new]
        pages = [range(row * PAGES, (row + 1) * PAGES) for row in rows]
        yield hal.Batch(past, new, pages, rows, drafts=drafts)
        for row, before, more, draft in zip(rows, past, new, drafts):
            lengths[row] = before + more - chance.randint(0, draft)


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_graph_of_every_mixer_serves_fifty_steps(name):
    driver = hal.select(name)
    eager, traced = (Hybrid(open_hybrid(driver)).to(driver.device) for _ in range(2))
    compiled = torch.compile(traced, fullgraph=True, dynamic=True)
    with torch.inference_mode():
        for turn, batch in enumerate(batches(50)):
            x = torch.randn(sum(batch.new), WIDTH, device=driver.device)
            want = eager(eager.runtime.plan(batch), x)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                got = compiled(traced.runtime.plan(batch, lane=turn % 2), x)
            torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.fixture
def runtime():
    return open_hybrid(hal.select("cpu"))


def traced(function, **options):
    return torch.compile(function, backend="aot_eager", **{"fullgraph": True} | options)


PROMPT = hal.Batch([0], [3], [[0]], [0])


def test_a_graph_refuses_what_an_eager_call_does(runtime):
    taps, x = torch.nn.Parameter(torch.ones(WIDTH, 4)), torch.ones(3, WIDTH)
    conv = traced(lambda step, x: step.causal_conv("conv", x, taps))
    old = runtime.plan(PROMPT)
    assert not conv(old, x).requires_grad
    with pytest.raises(hal.HalError, match="already run"):
        conv(old, x)
    step = runtime.plan(PROMPT)
    with pytest.raises(hal.HalError, match="retired"):
        conv(old, x)
    with pytest.raises(hal.HalError, match="holds 2 tokens, and the step has 3"):
        conv(step, x[:2])


@pytest.mark.parametrize(
    ("layer", "cause"), [("nonesuch", "no layer is named"), ("mla", "it is a LatentAttention")]
)
def test_a_wrong_layer_is_refused_while_tracing(runtime, layer, cause):
    conv = traced(lambda step, x: step.causal_conv(layer, x, x), fullgraph=False)
    with pytest.raises(hal.HalError, match=cause):
        conv(runtime.plan(PROMPT), torch.ones(3, WIDTH))


def test_the_parts_of_a_split_keep_their_order_in_one_graph(runtime):
    taps, x = torch.randn(WIDTH, 4), torch.randn(6, WIDTH)
    (early, _), (late, _) = hal.Batch([0], [6], [[0]], [0]).split(2)
    first = runtime.plan(early)
    second = runtime.plan(late, lane=1, after=first)

    def both(first, second):
        first.causal_conv("conv", x[:3], taps)
        return second.causal_conv("conv", x[3:], taps)

    want, _ = LAYERS["conv"].reference(x, taps)
    torch.testing.assert_close(traced(both)(first, second), want[3:].float())


def test_a_write_comes_before_the_call_that_reads_it(runtime):
    q, k, v = torch.randn(3, 3, HEADS, DIM)

    def attend(step):
        runtime.write("attention", k, v, torch.arange(3))
        return step.attention("reader", q)

    want, _ = LAYERS["reader"].reference(q, k, v)
    torch.testing.assert_close(traced(attend)(runtime.plan(PROMPT)), want.float())


@pytest.mark.filterwarnings("error:Dynamo does not know")  # as if it traced the dispatcher
def test_an_expand_function_breaks_the_graph_and_is_used(runtime):
    q, latent, up = (
        torch.randn(3, HEADS, DIM),
        torch.randn(3, WIDTH),
        torch.randn(HEADS, DIM, WIDTH),
    )

    def mla(step):
        ones = lambda latent: (latent.new_ones(len(latent), HEADS, DIM),) * 2  # noqa: E731
        return step.latent_attention("mla", q, q, latent, q[:, 0], up, up, expand=ones)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="as expand= is"):
        traced(mla)(runtime.plan(PROMPT))
    torch.testing.assert_close(traced(mla, fullgraph=False)(runtime.plan(PROMPT)), q * 0 + 1)


@dataclass(slots=True)
class DoubleCall(Call):
    x: torch.Tensor


@dataclass(frozen=True)
class Double(hal.Spec):
    call_type, roles = DoubleCall, ("long",)

    def check(self):
        pass

    def arguments(self):
        return (Arg("x", (WIDTH,)),)

    def output_shape(self):
        return (WIDTH,)


class DoubleKernel(Kernel):
    name, specs, roles = "double", (Double,), ("long",)

    def run(self, rows, call, cache, workspace):
        call.out[: rows.tokens] = 2 * call.x[: rows.tokens]


def test_an_outside_mixer_compiles_too():
    cpu = hal.select("cpu")
    driver = type("Driver", (type(cpu),), {"kernels": lambda _: [DoubleKernel, *cpu.kernels()]})
    runtime = driver(cpu.device).open({"twice": Double()}, LIMITS, dtype=torch.float32)
    step, x = runtime.plan(PROMPT), torch.randn(3, WIDTH)
    assert torch.equal(traced(lambda step: step.run("twice", DoubleCall(x)))(step), 2 * x)
    with pytest.raises(hal.HalError, match="it takes a DoubleCall, not a Call"):
        step.run("twice", Call())
