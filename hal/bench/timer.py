"""The one timer for hal, its peers and the floor."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hal import HalError

REPEATS = 20
CPU_REPEATS = 3
# How often 256 MiB are read before a replay. One read empties the L2; the others keep the device
# busy while the host enqueues the replay. Each later count is tried if the host fell behind.
EVICTION_READS = (4, 16, 64, 256)


def _nothing() -> None:
    """The hook of a call that can simply be repeated."""


@dataclass(frozen=True)
class Trial:
    """A call to time. `before` and `after` surround every execution of it, and are not timed."""

    call: Callable[[], object]
    before: Callable[[], object] = _nothing
    after: Callable[[], object] = _nothing

    def once(self) -> None:
        self.before()
        self.call()
        self.after()


def uses_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def repeats(device: torch.device) -> int:
    return CPU_REPEATS if device.type == "cpu" else REPEATS


def describe(device: torch.device) -> str:
    if uses_graphs(device):
        return f"median of {repeats(device)} graph replays with a cold L2"
    return f"median of {repeats(device)} calls by the wall clock"


def microseconds(trial: Trial, device: torch.device, window: int = 1) -> float:
    """The median of samples that are each the mean of `window` consecutive executions."""
    count = repeats(device) * window
    if uses_graphs(device):
        with torch.cuda.device(device):
            times = _replays(trial, count)
    else:
        times = _wall_clock(trial, count, device)
    return median_of_means(times, window)


def median_of_means(times: list[float], window: int) -> float:
    """A plain median would hide work that only some steps do, such as folding a ring."""
    means = [statistics.fmean(times[i : i + window]) for i in range(0, len(times), window)]
    return statistics.median(means)


def _wall_clock(trial: Trial, count: int, device: torch.device) -> list[float]:
    wait = torch.get_device_module(device).synchronize
    trial.once()
    times = []
    for _ in range(count):
        trial.before()
        wait(device)
        began = time.perf_counter()
        trial.call()
        wait(device)
        times.append((time.perf_counter() - began) * 1e6)
        trial.after()
    return times


def _replays(trial: Trial, count: int) -> list[float]:
    for _ in range(2):
        trial.once()
    trial.before()
    gc.collect()  # freeing an old graph or pinned buffer during a capture would spoil it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trial.call()
    graph.replay()  # capturing executes nothing, and `after` expects an execution
    trial.after()

    evict = torch.ones(64 << 20, device="cuda")  # reading leaves the L2 clean as well as cold
    evict.sum()
    for reads in EVICTION_READS:
        events = []
        for _ in range(count):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            trial.before()
            for _ in range(reads):
                evict.sum()
            start.record()
            graph.replay()
            end.record()
            # If the device has yet to reach `start`, it cannot wait for the host in the interval.
            late = start.query()
            trial.after()
            if late:
                break
            events.append((start, end))
        torch.cuda.synchronize()
        if len(events) == count:
            return [start.elapsed_time(end) * 1e3 for start, end in events]
    raise HalError("the host cannot enqueue replays ahead of the device, so times would include it")
