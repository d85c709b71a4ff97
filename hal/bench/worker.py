"""Runs jobs so that one's failure does not cost the others.

A kernel that faults leaves its process's device context unusable. So on an accelerator jobs run
in a child process, which is replaced when a failure has broken it.
"""

import gc
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

import hal
from hal.bench import timer
from hal.utils.workers import LOST, Child, in_parallel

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
        self._child: Child | None = None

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
            self._child.close()
            self._child = None

    def _submit(self, job: Callable[..., T], *args: Any) -> T | Failure:
        if self._child is None:
            self._child = Child(_serve, self._driver.name, str(self._driver.device))
        child = self._child
        try:
            child.forget_printed()
            child.pipe.send((job, args))
            result: T | Failure = child.pipe.recv()
        except LOST:
            result = Failure(f"it crashed: {child.cause_of_death()}", child.printed())
            self.close()
        return result


def compile_in_parallel(
    driver: hal.Driver,
    job: Callable[..., None],
    arguments: Sequence[tuple[Any, ...]],
    on_done: Callable[[], object] | None = None,
) -> None:
    """Run jobs that only fill the compilers' caches on disk.

    Their failures are dropped: the measurement that follows meets them again, and reports them.
    """
    pending = deque(arguments)

    def drain(worker: Worker) -> Iterator[object]:
        with suppress(IndexError):  # none is left
            while True:
                yield worker.run(job, *pending.popleft())

    count = min(COMPILERS, os.cpu_count() or 1)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(Worker(driver, isolated=True))) for _ in range(count)
        ]
        for _ in in_parallel(workers, drain):
            if on_done:
                on_done()


def _attempt(driver: hal.Driver, job: Callable[..., T], *args: Any) -> T | Failure:
    try:
        return job(driver, *args)
    except Exception as error:  # a peer can raise anything; the report shows it
        return Failure.of(error)


def _serve(pipe: Connection, name: str, device: str) -> None:
    driver = hal.select(name, device=device)
    if driver.device.type == "cuda" and driver.device.index is not None:
        torch.cuda.set_device(driver.device)  # peers launch on the current device
    while True:
        job, args = pipe.recv()
        result = _attempt(driver, job, *args)
        if driver.device.type == "cuda" and not isinstance(result, Failure):
            gc.collect()
            torch.cuda.empty_cache()  # other workers share the device
        pipe.send(result)


def _probe(driver: hal.Driver) -> None:
    """Fails if the context has faulted, or a capture was left half done."""
    if timer.uses_graphs(driver.device) and (
        torch.cuda.current_stream() != torch.cuda.default_stream()
    ):
        raise hal.HalError("a failed capture left its stream current")
    x = torch.randn(8, device=driver.device)
    timer.microseconds(timer.Trial(x.neg), driver.device)
