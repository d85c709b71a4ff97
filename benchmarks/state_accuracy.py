"""Accuracy, repeatability, scratch and scaling of the state layers, in bfloat16.

    python benchmarks/state_accuracy.py [--driver NAME] [--device DEV] [--only SECTION]...

Exits with 1 if a bound fails. On a CPU the sizes are reduced, and the bounds on scratch and time,
which are set for the full sizes on a GPU, are not applied.
"""

import argparse
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

import hal
from hal.bench.check import STATE_BOUND
from hal.bench.draw import Draw
from hal.bench.measure import is_reduced, measure, sized
from hal.bench.mixers import LAYER, mixer_for
from hal.bench.state import Sequences
from hal.bench.timer import uses_graphs
from hal.bench.worker import Failure, compile_in_parallel
from hal.bench.workloads import Workload, named

STATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
HEADS = 8
# Each layer of the long sequence has heads of each kind. Only the delta rule has the last.
GATES = {
    "usual gates": slice(0, 2),
    "gates near 0": slice(2, 4),
    "no decay": slice(4, 6),
    "no decay, β to 2": slice(6, 8),
}
RATES = (0.1, 0.01, 1e-4, 1e-5, 0, 0, 0, 0)  # by head: about the log-decay of a token, negated
LONG_LAYERS: dict[str, hal.Mamba2 | hal.LinearAttention | hal.GatedDelta] = {
    "mamba2": hal.Mamba2(HEADS, 64, 128, 1),
    "lightning": hal.LinearAttention(HEADS, 128, 128),
    "delta": hal.GatedDelta(HEADS, HEADS // 2, 128, 128),
    "kda": hal.GatedDelta(HEADS, HEADS, 128, 128, per_channel=True),
}
SCRATCH_BOUND = 0.25  # of the size of x
SCALING_BOUND = 11.0  # for ten times the tokens


@dataclass(frozen=True)
class Line:
    what: str
    value: str
    bound: str = ""
    passed: bool | None = None  # None: reported, with no bound


Measuring = Callable[[hal.Driver], Iterator[Line]]


def _open(driver: hal.Driver, w: Workload) -> Sequences:
    return Sequences(w, mixer_for(w, Draw(driver.device)), driver)


def _lengths(driver: hal.Driver) -> tuple[int, int]:
    """Of the long sequence: its prefill, and its decode steps."""
    return (96, 20) if is_reduced(driver) else (32768, 16384)


def _open_long(driver: hal.Driver, layers: list[tuple[str, torch.dtype]]) -> hal.Runtime:
    prompt, steps = _lengths(driver)
    specs = {f"{n}/{dtype}": replace(LONG_LAYERS[n], state_dtype=dtype) for n, dtype in layers}
    limits = hal.Limits(rows=1, tokens=prompt, context=prompt + steps)
    return driver.open(specs, limits, dtype=torch.bfloat16, num_slots=1)


class LongLayer:
    """A layer's inputs for the whole of the long sequence, and its outputs by state dtype."""

    def __init__(self, name: str, length: int, draw: Draw) -> None:
        self.name, self.spec = name, LONG_LAYERS[name]
        rates, spec = torch.tensor(RATES, device=draw.device), self.spec

        def normal(*shape: int) -> Tensor:
            return draw.normal(length, *shape)

        if isinstance(spec, hal.Mamba2):
            self._method, self._fixed = "mamba2", {"A": -rates}
            B, C = normal(1, spec.state_size), normal(1, spec.state_size)
            self._tokens = {"x": normal(HEADS, spec.head_dim), "dt": normal(HEADS), "B": B, "C": C}
        elif isinstance(spec, hal.LinearAttention):
            self._method, self._fixed = "linear_attention", {"slopes": rates}
            self._tokens = {letter: normal(HEADS, spec.key_dim) for letter in "qkv"}
        else:
            self._method, self._fixed = "gated_delta", {}
            g = -draw.uniform(length, HEADS, spec.key_dim if spec.per_channel else 1)
            beta = draw.uniform(length, HEADS)
            beta[:, GATES["no decay, β to 2"]] *= 2
            self._tokens = {letter: normal(spec.key_heads, spec.key_dim) for letter in "qk"}
            self._tokens["v"] = normal(HEADS, spec.value_dim)
            self._tokens |= {"g": (g * rates[:, None]).squeeze(2), "beta": beta}
        values = self._tokens["x" if isinstance(spec, hal.Mamba2) else "v"]
        self.outputs = {dtype: torch.full_like(values, torch.nan) for dtype in STATE_DTYPES}

    def run(self, step: hal.Step, tokens: Tensor) -> None:
        inputs = {name: x[tokens] for name, x in self._tokens.items()} | self._fixed
        for dtype, outputs in self.outputs.items():
            outputs[tokens] = getattr(step, self._method)(f"{self.name}/{dtype}", **inputs)

    def reference(self, tokens: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        inputs = {name: x[tokens] for name, x in self._tokens.items()}
        return self.spec.reference(**inputs, **self._fixed, state=state)


def accuracy(driver: hal.Driver) -> Iterator[Line]:
    """One long sequence: a prefill in one step, then decode steps, of all layers at once."""
    (prompt, steps), draw = _lengths(driver), Draw(driver.device)
    layers = [LongLayer(name, prompt + steps, draw) for name in LONG_LAYERS]
    runtime = _open_long(driver, list(product(LONG_LAYERS, STATE_DTYPES)))
    token = torch.zeros(1, dtype=torch.int64, device=driver.device)

    def decode(step: hal.Step) -> None:
        for layer in layers:
            layer.run(step, token)
        token.add_(1)

    bucket = hal.Bucket(rows=1, tokens=1, max_new=1)
    replay = runtime.capture(decode, bucket) if runtime.can_capture(bucket) else None
    step = runtime.plan(hal.Batch([0], [prompt], slots=[0]))
    for layer in layers:
        layer.run(step, torch.arange(prompt, device=driver.device))
    exports = [runtime.export_sequence(prompt, slot=0)]
    token.fill_(prompt)
    for past in range(prompt, prompt + steps):
        batch = hal.Batch([past], [1], slots=[0])
        if replay:
            replay(batch)
        else:
            decode(runtime.plan(batch))
    exports.append(runtime.export_sequence(prompt + steps, slot=0))

    stages = {f"{prompt}-token prefill": slice(prompt), f"{steps} more steps": slice(prompt, None)}
    for layer in layers:
        state = None
        for (stage, tokens), exported in zip(stages.items(), exports, strict=True):
            out, state = layer.reference(tokens, state)
            for dtype, outputs in layer.outputs.items():
                found = outputs[tokens], exported[f"{layer.name}/{dtype}/state"].to(state.device)
                yield from _errors(layer, dtype, stage, found, (out, state))


def _errors(
    layer: LongLayer,
    dtype: torch.dtype,
    stage: str,
    found: tuple[Tensor, Tensor],
    expected: tuple[Tensor, Tensor],
) -> Iterator[Line]:
    """For each kind of head, its worst. A 16-bit state has no bound but to stay finite."""

    def by_head(got: Tensor, want: Tensor) -> Tensor:
        error: Tensor = (got - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
        return error

    got, want = found[0].transpose(0, 1), expected[0].transpose(0, 1)
    end = by_head(got[:, -256:], want[:, -256:])
    errors = torch.stack([by_head(got, want), end, by_head(found[1], expected[1])])
    for gates, heads in GATES.items():
        if "β" in gates and not isinstance(layer.spec, hal.GatedDelta):
            continue
        worst = errors[:, heads].amax(1)
        what = f"{layer.name}, {str(dtype).removeprefix('torch.')} state, {gates}, {stage}"
        value = "output {:.1e}, its end {:.1e}, state {:.1e}".format(*worst.tolist())
        if not worst.isfinite().all():
            yield Line(what, value, "finite", False)
        elif dtype == torch.float32:
            yield Line(what, value, f"< {STATE_BOUND:.0e}", bool(worst.max() < STATE_BOUND))
        else:
            yield Line(what, value)


def repeatability(w: Workload, driver: hal.Driver) -> Iterator[Line]:
    """The same step from the same slots, rows spread over the ring: output and slots, in full."""
    w, repeats = sized(w, driver), 3 if is_reduced(driver) else 50
    sequences = _open(driver, w)
    sequences.stagger()
    trial = sequences.repeating()
    results = [sequences.out, *sequences.runtime.caches[LAYER].values()]
    trial.once()
    first = [_bits(tensor).clone() for tensor in results]
    same = 1
    for _ in range(repeats - 1):
        trial.once()
        same += all(torch.equal(_bits(t), bits) for t, bits in zip(results, first, strict=True))
    finite = bool(sequences.finite)
    value = f"{same} of {repeats} have the first one's bits" + ("" if finite else ", not finite")
    yield Line(w.id, value, "all", finite and same == repeats)


def _bits(tensor: Tensor) -> Tensor:
    """NaN, which an unused cell may hold, equals itself as an integer."""
    return tensor.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def scratch(driver: hal.Driver) -> Iterator[Line]:
    w = sized(named("mamba2-prefill/8x2048"), driver)
    sequences = _open(driver, w)
    sequences.plan(w.new)
    workspace, x = sequences.runtime.workspace.nbytes, sequences.mixer.tokens[0].nbytes
    if is_reduced(driver):  # torch keeps no statistics of a CPU's memory
        yield Line(f"{w.id}, workspace alone / x", f"{workspace / x:.3f}")
        return
    memory = torch.get_device_module(driver.device)
    gc.collect()  # garbage freed during the call would hide what it allocates
    memory.reset_peak_memory_stats(driver.device)
    before = memory.memory_allocated(driver.device)
    sequences.call()
    allocated = memory.max_memory_allocated(driver.device) - before
    share = (workspace + allocated) / x
    value = f"{share:.3f}: workspace {workspace / 2**20:.1f} MiB, call {allocated / 2**20:.1f} MiB"
    yield Line(f"{w.id}, scratch / x", value, f"< {SCRATCH_BOUND}", share < SCRATCH_BOUND)


def scaling(driver: hal.Driver) -> Iterator[Line]:
    w = sized(named("mamba2-prefill/8x2048"), driver)
    base = measure(w, driver, check=False).microseconds
    longer = replace(w, new=tuple(10 * n for n in w.new))
    for large in (longer, replace(w, new=w.new * 10, past=w.past * 10)):
        time = measure(large, driver, check=False).microseconds
        what = f"mamba2-prefill, time of {_size(large)} / {_size(w)}"
        value = f"{time / base:.2f}: {time:.0f} / {base:.0f} us"
        if is_reduced(driver):
            yield Line(what, value)
        else:
            yield Line(what, value, f"<= {SCALING_BOUND:g}", time <= SCALING_BOUND * base)


def _size(w: Workload) -> str:
    return f"{len(w.new)}x{w.new[0]}"


def _repeated_workloads() -> list[Workload]:
    names = ["mamba2-prefill/8x2048", "mamba2-prefill/1x8192-tp8", "mamba2-decode/b64"]
    names += ["mamba2-verify/b64x4", "lightning-prefill/8x2048", "lightning-decode/b64"]
    names += ["delta-prefill/1x8192", "delta-prefill/8x2048"]
    names += ["delta-decode/b64", "delta-verify/b64x4"]
    row, decode = named("lightning-prefill/1x8192"), named("lightning-decode/b64")
    return [
        *map(named, names),
        replace(row, name="1x8192-h16", shape=row.shape | {"heads": 16}),
        replace(decode, family="lightning-verify", name="b64x4", new=(4,) * 64),
        *map(named, ["conv-prefill/8x2048", "conv-decode/b256"]),
    ]


SECTIONS: dict[str, dict[str, Measuring]] = {
    "accuracy": {"accuracy": accuracy},
    "repeats": {w.id: partial(repeatability, w) for w in _repeated_workloads()},
    "scratch": {"scratch": scratch},
    "scaling": {"scaling": scaling},
}


def _compile(driver: hal.Driver, job: Workload | tuple[str, torch.dtype]) -> None:
    if isinstance(job, Workload):
        _open(driver, job)
    else:
        _open_long(driver, [job])


def precompile(driver: hal.Driver, sections: list[str]) -> None:
    jobs: list[Workload | tuple[str, torch.dtype]] = []
    if "accuracy" in sections:
        jobs += product(LONG_LAYERS, STATE_DTYPES)
    if "repeats" in sections:
        jobs += [sized(w, driver) for w in _repeated_workloads()]
    compile_in_parallel(driver, _compile, [(job,) for job in jobs])


def _lines(name: str, measuring: Measuring, driver: hal.Driver) -> Iterator[Line]:
    try:
        yield from measuring(driver)
    except Exception as error:  # a failure, which must not cost the other measurements
        failure = Failure.of(error)
        print(failure.traceback, file=sys.stderr)
        yield Line(name, failure.reason, "runs", False)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--driver", metavar="NAME")
    parser.add_argument("--device", metavar="DEV")
    parser.add_argument("--only", action="append", choices=SECTIONS)
    args = parser.parse_args(arguments)
    try:
        driver = hal.select(args.driver, device=args.device)
    except hal.HalError as error:
        parser.error(str(error))

    sections = args.only or list(SECTIONS)
    if uses_graphs(driver.device):
        precompile(driver, sections)
    remarks = [", emulated"] * driver.emulated + [", reduced sizes"] * is_reduced(driver)
    print(f"Driver {driver.name} on {driver.device}{''.join(remarks)}. Errors are relative.\n")
    print(f"| {'Measurement':62} | {'Result':50} | {'Bound':7} | {'':6} |")
    print(f"|{'-' * 64}|{'-' * 52}|{'-' * 9}|{'-' * 8}|")
    failed = False
    for section in sections:
        for name, measuring in SECTIONS[section].items():
            for line in _lines(name, measuring, driver):
                verdict = {True: "ok", False: "FAILED", None: ""}[line.passed]
                row = f"| {line.what:62} | {line.value:50} | {line.bound:7} | {verdict:6} |"
                print(row, flush=True)
                failed |= line.passed is False
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
