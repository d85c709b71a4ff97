"""Rule 9: after `open` and `bind`, nothing compiles and the host does not wait for the device."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal.conformance.case import Declined, case, each
from hal.conformance.harness import (
    CACHED,
    FAMILIES,
    PAD,
    Rig,
    Row,
    Work,
)
from hal.conformance.harness.allocators import Interleaved
from hal.conformance.harness.lanes import forward_split, joined
from hal.conformance.harness.views import LAYOUTS
from hal.conformance.trial import Trial

SERVED = (*FAMILIES, "window", "attention-fp8", "mla-expand", "mamba2-plain")
BUSY_CYCLES = 10**9  # over half a second, far longer than the host needs to queue a step


def serve_everything(rig: Rig) -> None:
    """Sizes of 1 and multiples of 16 are those on which a compiler specialises integers."""
    for tokens in (1, 2, 15, 16, 17, 255, 256, 257):
        sequence = rig.sequence(tokens)
        rig.run(Row(sequence, min(tokens, 32)), lse=False)
    sequences = [rig.sequence() for _ in range(9)]
    for rows in range(1, 10):
        rig.run(*(Row(sequence, 1) for sequence in sequences[:rows]))
        rig.run(*(Row(sequence, 1 + index, 1) for index, sequence in enumerate(sequences[:rows])))
    rig.run(Row(rig.fork(sequence), 9, snapshots={sequence.length + 2: rig.sequence()}), spare=7)
    rig.run(Row(sequence, 2), PAD, spare=14, bucket=hal.Bucket(4, 16, 4))
    for view in LAYOUTS.values():
        work = rig.prepare(Row(sequences[0], 1), Row(sequences[1], 6))
        inputs = {name: view(tensors) for name, tensors in work.inputs.items()}
        rig.verify(work, rig.forward(rig.plan(work.batch), inputs))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        rig.draw_parameters(dtype)
        rig.run(Row(rig.sequence(), 1), Row(rig.sequence(), 6))


@case(on_device=True, fresh=True)
@each("engine_owned", [False, True])
def nothing_compiles_while_serving(trial: Trial, engine_owned: bool) -> None:
    """Counts the kernels that are compiled, or loaded from the disk cache."""
    if "triton" not in sys.modules:
        raise Declined("the driver does not use Triton")
    compilation = importlib.import_module("triton.knobs").compilation
    compiled: list[str] = []
    with compilation.scope():
        compilation.listener = lambda *, src, **_: compiled.append(src.name)
        allocate = Interleaved(trial.driver.device, gap=3) if engine_owned else None
        rig = trial.open(*SERVED, allocate=allocate, num_pages=160, num_slots=32)
        opening = len(compiled)
        serve_everything(rig)
    assert not compiled[opening:], f"compiled while serving: {compiled[opening:]}"
    if not opening:
        raise Declined("Triton compiled nothing in `open` either, so this proves nothing")


def device_module(*needs: str) -> Any:
    """Such as `torch.cuda`, if it has these functions."""
    module = torch.get_device_module()
    if missing := [name for name in needs if not hasattr(module, name)]:
        raise Declined(f"it needs {module.__name__}.{missing[0]}")
    return module


@contextlib.contextmanager
def waits_forbidden() -> Iterator[None]:
    module = device_module("set_sync_debug_mode")
    module.set_sync_debug_mode("error")
    try:
        yield
    finally:
        module.set_sync_debug_mode("default")


def crowded_step(rig: Rig) -> Work:
    """Fresh and cached rows, short and long, with drafts, a fork, a snapshot and padding."""
    parent, a, b = (rig.sequence(length) for length in (40, 21, 5))
    return rig.prepare(
        Row(a, 30, snapshots={32: rig.sequence()}),
        Row(b, 4, drafts=3),
        PAD,
        Row(rig.fork(parent), 1),
        Row(rig.sequence(), 9),
        spare=3,
    )


@case(on_device=True)
@each("name", SERVED)
def a_step_never_waits_for_the_device(rig: Rig) -> None:
    work = crowded_step(rig)
    with waits_forbidden():
        outputs = rig.forward(rig.plan(work.batch), work.inputs)
        try:
            torch.ones(1, device=rig.device).item()
        except RuntimeError as error:
            assert "synchroniz" in str(error)
        else:
            raise AssertionError("torch reports no wait at all, so this proves nothing")
    rig.verify(work, outputs)


@case(on_device=True)
@each("name", ["attention-fp8"])
def copies_writes_and_merges_never_wait(rig: Rig, name: str) -> None:
    scales: dict[str, Any] = {
        key: torch.tensor([value], device=rig.device) for key, value in rig.parameters[name].items()
    }
    work = rig.prepare(Row(rig.sequence(), 3))
    [page], inputs = work.owned[name], work.inputs[name]
    locations = torch.arange(3, device=rig.device) + 5 * 16
    with waits_forbidden():
        rig.runtime.write(name, inputs["k"], inputs["v"], locations, **scales)
        rig.runtime.copy_pages([(5, page)])
        part: Any = rig.call(rig.plan(work.batch), name, inputs, k=None, v=None, **scales)
        out, _ = rig.runtime.merge(*part, *part)
    rig.check_outputs(work, {name: (out, None)})


@case(on_device=True)
def the_host_runs_ahead_of_a_busy_device(trial: Trial) -> None:
    """Also sees waits on events, which torch's debug mode does not, and a reused upload buffer."""
    module, rig = device_module("_sleep"), trial.open(*CACHED, "mla-expand")
    warm = crowded_step(rig)
    rig.verify(warm, rig.forward(rig.plan(warm.batch), warm.inputs))
    first, second = crowded_step(rig), rig.prepare(Row(rig.sequence(), 7), Row(rig.sequence(), 2))
    idle = module.Event()
    module.synchronize()
    module._sleep(2 * BUSY_CYCLES)
    idle.record()
    outputs = rig.forward(rig.plan(first.batch), first.inputs)
    assert not idle.query()
    later = rig.forward(rig.plan(second.batch), second.inputs)
    rig.check_outputs(first, outputs)
    rig.check_outputs(second, later)


@case(on_device=True)
def after_orders_a_cut_row_across_streams(trial: Trial) -> None:
    """The first part's stream is held up, so the second finishes first unless it is ordered."""
    module, rig = device_module("_sleep"), trial.open(*CACHED)
    work = rig.prepare(Row(rig.sequence(5), 40))
    streams = [module.Stream(), module.Stream()]
    entries: list[int] = []

    @contextlib.contextmanager
    def on_lane(lane: int) -> Iterator[None]:
        with module.stream(streams[lane]):
            if lane == 0 and entries:
                module._sleep(BUSY_CYCLES // 20)
            entries.append(lane)
            yield

    module.synchronize()
    results = forward_split(rig, work, 2, on_lane=on_lane)
    module.synchronize()
    rig.verify(work, joined(results))
