"""Runs tasks in a process of their own, so that a crash or a hang costs one case."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

import hal
from hal.conformance.case import all_cases
from hal.conformance.trace import Ending, Phase, Task, Trace
from hal.conformance.trial import attempt
from hal.conformance.watch import labels
from hal.plugins.discovery import describe

START_SECONDS = 600
OPENING_FACTOR = 10  # an open may be silent this many times longer than a step
OUTPUT_CHARACTERS = 3000  # of what a failed case printed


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
        self._target, self._patience = target, timeouts
        self._process: BaseProcess | None = None
        self._facts: dict[str, Any] = {}
        self._used = self._closed = False
        self._output = tempfile.NamedTemporaryFile(prefix="hal-conformance-")  # noqa: SIM115

    def facts(self) -> dict[str, Any]:
        if self._process is None:
            self._start()
        return self._facts

    def run(self, task: Task) -> Trace:
        traits = all_cases()[task.case].traits
        if (
            self._used
            and traits.fresh
            and not (traits.on_device and self._facts["device"] == "cpu")
        ):
            self._stop()
        trace = Trace()
        try:
            facts = self.facts()
        except hal.HalError as error:
            trace.note(Ending("failed", str(error), "start"))
            return trace
        self._used = True
        self._output.truncate(0)
        ending = self._follow(task, trace, facts)
        lost = ending.kind in ("crash", "hang")
        # An error from a device may have left its context unusable.
        raised = ending.outcome == "failed" and ending.kind != "AssertionError"
        if lost or (raised and facts["device"] != "cpu"):
            self._stop()
        if ending.outcome == "failed":
            details = "\n".join(filter(None, [ending.details, self._printed()]))
            ending = ending._replace(details=details or None)
        trace.note(ending)
        return trace

    def close(self) -> None:
        """This may come from another thread, whose case then ends as a crash."""
        self._closed = True
        if process := self._process:
            process.kill()

    def _follow(self, task: Task, trace: Trace, facts: Mapping[str, Any]) -> Ending:
        timeouts = self._patience
        try:
            self._pipe.send(task)
            while trace.ending is None:
                limit, began = timeouts.limit(trace, facts), time.monotonic()
                if not self._pipe.poll(limit):
                    timeouts.hangs[trace.latest, trace.phase] += 1
                    self._ask_for_its_stack()
                    return Ending("failed", f"it hung: no sign of life for {limit:.3g} s", "hang")
                silence = time.monotonic() - began
                timeouts.longest[trace.phase] = max(timeouts.longest[trace.phase], silence)
                trace.note(self._pipe.recv())
        except (EOFError, OSError):
            return Ending("failed", f"it crashed: {self._death()}", "crash")
        return trace.ending

    def _start(self) -> None:
        if self._closed:
            raise hal.HalError("the run was stopped")
        # Forked from a server that has imported torch and no more, a worker starts at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._target, dict(os.environ), self._output.name
        process = context.Process(target=_serve, args=arguments)
        process.start()
        self._process, self._used = process, False
        theirs.close()
        try:
            ready = self._pipe.poll(START_SECONDS)
            answer = self._pipe.recv() if ready else f"it did not start in {START_SECONDS} s"
        except (EOFError, OSError):
            answer = f"it crashed while starting: {self._death()}\n{self._printed()}".strip()
        if not isinstance(answer, dict):
            self._stop()
            name = self._target.driver
            raise hal.HalError(f"driver {name!r}: {answer}") if isinstance(answer, str) else answer
        self._facts = answer

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join(10)
            self._pipe.close()

    def _ask_for_its_stack(self) -> None:
        assert self._process and self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        self._process.join(1)  # it prints the stack, and the signal then ends it

    def _death(self) -> str:
        assert self._process
        self._process.join(10)
        code = self._process.exitcode
        if code is not None and code < 0:
            return f"signal {-code}, {signal.strsignal(-code)}"
        return f"the process exited with status {code}"

    def _printed(self) -> str:
        text = Path(self._output.name).read_text(errors="replace").strip()
        return text.partition("\nExtension modules:")[0][-OUTPUT_CHARACTERS:]


def _serve(pipe: Connection, target: Target, environment: dict[str, str], output: str) -> None:
    os.environ.clear()
    os.environ.update(environment)  # the server's dates from when it was started
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in 1, 2:
        os.dup2(file, stream)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)  # the parent ends the run
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    torch.set_num_threads(1)
    try:
        driver, facts = target.select()
    except hal.HalError as error:
        pipe.send(error)
        return
    pipe.send(facts)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(attempt(driver, pipe.recv(), pipe.send))


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
