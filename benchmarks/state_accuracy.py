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

import torch
from torch import Tensor

import hal
from hal.bench.check import STATE_BOUND
from hal.bench.draw import Draw
from hal.bench.measure import is_reduced, measure, sized
from hal.bench.mixers import LAYER, Delta, Lightning, Mamba2, mixer_for
from hal.bench.state import Sequences
from hal.bench.timer import uses_graphs
from hal.bench.worker import Failure, compile_in_parallel
from hal.bench.workloads import Workload, named

STATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SCANS: dict[str, type[Mamba2 | Lightning | Delta]] = {
    "mamba2": Mamba2,
    "lightning": Lightning,
    "delta": Delta,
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


def _long_row(layer: str, driver: hal.Driver) -> Workload:
    w = sized(named(f"{layer}-prefill/1x8192"), driver)
    return replace(w, new=(192 if is_reduced(driver) else 32768,))


def _open(driver: hal.Driver, w: Workload, state_dtype: torch.dtype | None = None) -> Sequences:
    draw = Draw(driver.device)
    if state_dtype is None:
        return Sequences(w, mixer_for(w, draw), driver)
    return Sequences(w, SCANS[w.layer](w, draw, state_dtype), driver)


def _compile(driver: hal.Driver, w: Workload, state_dtype: torch.dtype | None) -> None:
    _open(driver, w, state_dtype)


def accuracy(layer: str, driver: hal.Driver) -> Iterator[Line]:
    """One long sequence: a prefill in one step, then decode steps."""
    w = _long_row(layer, driver)
    steps, tail = (20, 32) if is_reduced(driver) else (4096, 256)
    # Every dtype draws the same inputs, so the slow reference runs once for each stage.
    expected: list[tuple[Tensor, Tensor]] = []
    for dtype in STATE_DTYPES:
        sequences = _open(driver, w, dtype)
        sequences.advance(w.new)
        stages = sequences.stretches()
        sequences.start_decoding()
        for _ in range(steps):
            sequences.advance([1])
        stages += sequences.stretches()
        if not expected:
            state = sequences.first_states[0]
            for stage in stages:
                out, state = sequences.mixer.reference(stage.tokens, state)
                expected.append((out, state))

        names = f"{w.new[0]}-token prefill", f"{steps} more decode steps"
        for name, stage, (out, state) in zip(names, stages, expected, strict=True):
            whole = sequences.compare([stage], [(out, state)])
            end = sequences.compare([replace(stage, out=stage.out[-tail:])], [(out[-tail:], state)])
            what = f"{layer}, {str(dtype).removeprefix('torch.')} state, {name}"
            value = f"output {whole.errors['output']:.1e}, its end {end.errors['output']:.1e}, "
            value += f"state {end.errors['state']:.1e}"
            if not whole.finite:
                yield Line(what, value, "finite", False)
            elif dtype == torch.float32:
                yield Line(what, value, f"< {STATE_BOUND:.0e}", not whole.faults + end.faults)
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
    names += ["delta-prefill/1x8192", "delta-prefill/8x2048", "delta-verify/b64x4"]
    row, decode = named("lightning-prefill/1x8192"), named("lightning-decode/b64")
    return [
        *map(named, names),
        replace(row, name="1x8192-h16", shape=row.shape | {"heads": 16}),
        replace(decode, family="lightning-verify", name="b64x4", new=(4,) * 64),
        *map(named, ["conv-prefill/8x2048", "conv-decode/b256"]),
    ]


SECTIONS: dict[str, dict[str, Measuring]] = {
    "accuracy": {layer: partial(accuracy, layer) for layer in SCANS},
    "repeats": {w.id: partial(repeatability, w) for w in _repeated_workloads()},
    "scratch": {"scratch": scratch},
    "scaling": {"scaling": scaling},
}


def precompile(driver: hal.Driver, sections: list[str]) -> None:
    jobs: list[tuple[Workload, torch.dtype | None]] = []
    if "accuracy" in sections:
        jobs += [(_long_row(layer, driver), dtype) for layer in SCANS for dtype in STATE_DTYPES]
    if "repeats" in sections:
        jobs += [(sized(w, driver), None) for w in _repeated_workloads()]
    compile_in_parallel(driver, _compile, jobs)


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
    print(f"| {'Measurement':52} | {'Result':50} | {'Bound':7} | {'':6} |")
    print(f"|{'-' * 54}|{'-' * 52}|{'-' * 9}|{'-' * 8}|")
    failed = False
    for section in sections:
        for name, measuring in SECTIONS[section].items():
            for line in _lines(name, measuring, driver):
                verdict = {True: "ok", False: "FAILED", None: ""}[line.passed]
                row = f"| {line.what:52} | {line.value:50} | {line.bound:7} | {verdict:6} |"
                print(row, flush=True)
                failed |= line.passed is False
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
