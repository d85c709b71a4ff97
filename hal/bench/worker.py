"""Runs jobs so that one's failure does not cost the others.

A kernel that faults leaves its process's device context unusable. So on an accelerator jobs run
in a child process, which is replaced when a failure has broken it.
"""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

import hal
from hal.bench import timer

T = TypeVar("T")
COMPILERS = 14  # processes; each holds one workload's tensors on the device


@dataclass(frozen=True)
class Failure:
    reason: str
    traceback: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return Failure(reason, "".join(traceback.format_exception(error)))


class Worker:
    def __init__(self, driver: hal.Driver, *, isolated: bool) -> None:
        self._driver, self._isolated = driver, isolated
        self._child: ProcessPoolExecutor | None = None

    def run(self, job: Callable[..., T], *args: Any) -> T | Failure:
        """The result of `job(driver, *args)`."""
        if not self._isolated:
            return _attempt(self._driver, job, *args)
        result = self._submit(job, *args)
        if isinstance(result, Failure) and isinstance(self._submit(_probe), Failure):
            self.close()
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child.shutdown(cancel_futures=True)
            self._child = None

    def _submit(self, job: Callable[..., T], *args: Any) -> T | Failure:
        if self._child is None:
            self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        name, device = self._driver.name, str(self._driver.device)
        try:
            return self._child.submit(_in_child, name, device, job, *args).result()
        except Exception as error:  # the child died, or could not clean up
            return Failure.of(error)


def compile_in_parallel(
    driver: hal.Driver,
    job: Callable[..., None],
    arguments: Sequence[tuple[Any, ...]],
    on_done: Callable[[], object] | None = None,
) -> None:
    """Run jobs that only fill the compilers' caches on disk.

    Their failures are dropped: the measurement that follows meets them again, and reports them.
    """
    queue: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    for args in arguments:
        queue.put(args)

    def drain() -> None:
        with closing(Worker(driver, isolated=True)) as worker:
            while True:
                try:
                    args = queue.get_nowait()
                except Empty:
                    return
                worker.run(job, *args)
                if on_done:
                    on_done()

    count = min(COMPILERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count) as pool:
        for future in [pool.submit(drain) for _ in range(count)]:
            future.result()


def _attempt(driver: hal.Driver, job: Callable[..., T], *args: Any) -> T | Failure:
    try:
        return job(driver, *args)
    except Exception as error:  # a peer can raise anything; the report shows it
        return Failure.of(error)


@cache
def _select(name: str, device: str) -> hal.Driver:
    driver = hal.select(name, device=device)
    if driver.device.type == "cuda" and driver.device.index is not None:
        torch.cuda.set_device(driver.device)  # peers launch on the current device
    return driver


def _in_child(name: str, device: str, job: Callable[..., T], *args: Any) -> T | Failure:
    driver = _select(name, device)
    result = _attempt(driver, job, *args)
    if driver.device.type == "cuda" and not isinstance(result, Failure):
        gc.collect()
        torch.cuda.empty_cache()  # other workers share the device
    return result


def _probe(driver: hal.Driver) -> None:
    """Fails if the context has faulted, or a capture was left half done."""
    if timer.uses_graphs(driver.device) and (
        torch.cuda.current_stream() != torch.cuda.default_stream()
    ):
        raise hal.HalError("a failed capture left its stream current")
    x = torch.randn(8, device=driver.device)
    timer.microseconds(timer.Trial(x.neg), driver.device)
