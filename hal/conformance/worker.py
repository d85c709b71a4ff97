"""Runs tasks in a process of their own, so that a crash or a hang costs one case."""

import importlib
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import hal
from hal.conformance.case import all_cases
from hal.conformance.trace import Ending, Phase, Task, Trace
from hal.conformance.trial import attempt
from hal.conformance.watch import labels
from hal.plugins.discovery import describe
from hal.utils.workers import LOST, Child

START_SECONDS = 600
OPENING_FACTOR = 10  # an open may be silent this many times longer than a step


@dataclass(frozen=True)
class Target:
    """The driver under test."""

    driver: str
    device: str | None = None
    preload: str | None = None  # a module to import first

    def select(self) -> tuple[hal.Driver, dict[str, Any]]:
        """The driver, and what a report says of it."""
        if not __debug__:
            raise hal.HalError("the kit's checks are assertions, which Python's -O removes")
        try:
            if self.preload:
                importlib.import_module(self.preload)
            driver = hal.select(self.driver, device=self.device)
            names = list(labels(driver).values())
        except hal.HalError:
            raise
        except Exception as error:
            raise hal.HalError(f"driver {self.driver!r} did not start: {describe(error)}") from None
        device, chip = driver.device, None
        if device.type != "cpu":
            module = torch.get_device_module(device)
            if device.index is not None:
                module.set_device(device)
            chip = module.get_device_name(device) if hasattr(module, "get_device_name") else None
        return driver, {
            "driver": driver.name,
            "description": str(driver),
            "device": str(device),
            "chip": chip,
            "evidence": "emulated" if driver.emulated else "device",
            "kernels": names,
        }


class Timeouts:
    """How long a case may be silent. All workers share one.

    A kernel that has hung gets a few times the longest silence that ended, and less with each
    hang: it may hang in hundreds of cases, and the run has failed already.
    """

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.hangs: Counter[tuple[str | None, Phase]] = Counter()
        self.longest = dict.fromkeys(Phase, 0.3)

    def limit(self, trace: Trace, facts: Mapping[str, Any]) -> float | None:
        if trace.phase is Phase.QUEUEING:
            return None
        native = (facts["device"], facts["evidence"]) == ("cpu", "device")
        seconds = self.seconds or (20 if native else 120)
        seconds *= OPENING_FACTOR if trace.phase is Phase.OPENING else 1
        hangs = self.hangs[trace.latest, trace.phase]
        return min(seconds, max(3, 10 - hangs) * self.longest[trace.phase]) if hangs else seconds


class InProcess:
    """Runs tasks here, for a debugger. Nothing is isolated."""

    def __init__(self, target: Target) -> None:
        self._driver, self._facts = target.select()

    def facts(self) -> dict[str, Any]:
        return self._facts

    def run(self, task: Task) -> Trace:
        trace = Trace()
        trace.note(attempt(self._driver, task, trace.note))
        return trace

    def close(self) -> None:
        pass


class Worker:
    """A child process, started when it is needed, and again after it is lost."""

    def __init__(self, target: Target, timeouts: Timeouts) -> None:
        self._target, self._timeouts = target, timeouts
        self._child: Child | None = None
        self._facts: dict[str, Any] = {}
        self._used = self._closed = False

    def facts(self) -> dict[str, Any]:
        self._started()
        return self._facts

    def run(self, task: Task) -> Trace:
        traits = all_cases()[task.case].traits
        if self._used and traits.fresh:
            declines = traits.on_device and self._facts["device"] == "cpu"
            if not declines:
                self._stop()
        trace = Trace()
        try:
            child = self._started()
        except hal.HalError as error:
            trace.note(Ending("failed", str(error), "start"))
            return trace
        self._used = True
        child.forget_printed()
        ending = self._follow(child, task, trace)
        if ending.outcome == "failed":
            details = "\n".join(filter(None, [ending.details, child.printed()]))
            ending = ending._replace(details=details or None)
        lost = ending.kind in ("crash", "hang")
        # An error from a device may have left its context unusable.
        raised = ending.outcome == "failed" and ending.kind != "AssertionError"
        if lost or (raised and self._facts["device"] != "cpu"):
            self._stop()
        trace.note(ending)
        return trace

    def close(self) -> None:
        """This may come from another thread, whose case then ends as a crash."""
        self._closed = True
        if child := self._child:
            child.kill()

    def _follow(self, child: Child, task: Task, trace: Trace) -> Ending:
        timeouts = self._timeouts
        try:
            child.pipe.send(task)
            while trace.ending is None:
                limit, began = timeouts.limit(trace, self._facts), time.monotonic()
                if not child.pipe.poll(limit):
                    timeouts.hangs[trace.latest, trace.phase] += 1
                    child.print_stack()
                    return Ending("failed", f"it hung: no sign of life for {limit:.3g} s", "hang")
                silence = time.monotonic() - began
                timeouts.longest[trace.phase] = max(timeouts.longest[trace.phase], silence)
                trace.note(child.pipe.recv())
        except LOST:
            return Ending("failed", f"it crashed: {child.cause_of_death()}", "crash")
        return trace.ending

    def _started(self) -> Child:
        if self._child is not None:
            return self._child
        if self._closed:
            raise hal.HalError("the run was stopped")
        child = self._child = Child(_serve, self._target)
        self._used = False
        try:
            ready = child.pipe.poll(START_SECONDS)
            answer = child.pipe.recv() if ready else f"it did not start in {START_SECONDS} s"
        except LOST:
            death = child.cause_of_death()
            answer = f"it crashed while starting: {death}\n{child.printed()}".strip()
        if not isinstance(answer, dict):
            self._stop()
            name = self._target.driver
            raise hal.HalError(f"driver {name!r}: {answer}") if isinstance(answer, str) else answer
        self._facts = answer
        return child

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            child.close()


def _serve(pipe: Connection, target: Target) -> None:
    torch.set_num_threads(1)
    try:
        driver, facts = target.select()
    except hal.HalError as error:
        pipe.send(error)
        return
    pipe.send(facts)
    while True:
        pipe.send(attempt(driver, pipe.recv(), pipe.send))
