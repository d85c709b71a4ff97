"""Takes one case through every kernel that is made for it, and shrinks what fails."""

import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from hal.conformance.case import DTYPES, all_cases
from hal.conformance.report import NO_KERNEL, Result
from hal.conformance.trace import Task, Trace, Use
from hal.conformance.watch import KernelRefused, Refused
from hal.conformance.worker import InProcess, Target, Timeouts, Worker

SHRUNK_FAILURES = 5  # in one run; a later one is shrunk by the command that repeats it
SHRINK_SECONDS = 30  # for the first; each later one gets half as long
REFUSALS = Refused.__name__, KernelRefused.__name__
SETTINGS = ("HAL_", "TRITON_INTERPRET")  # the variables that a repeat needs


def settings() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(SETTINGS)}


@dataclass
class Exam:
    """What the examiners of one run share."""

    target: Target
    timeouts: Timeouts
    one_dtype: bool = False  # a case goes on to the next dtype only for kernels that decline it
    shrunk: list[str] = field(default_factory=list)
    refusals: dict[object, Trace] = field(default_factory=dict)  # by kernel, dtype and jobs

    def command(self, task: Task) -> str:
        words = ["hal", "conformance"]
        for name, value in vars(self.target).items():
            words += [f"--{name}", value] if value else []
        variables = [f"{name}={shlex.quote(value)}" for name, value in settings().items()]
        return " ".join([*variables, shlex.join([*words, "--only", task.id])])


class Examiner:
    def __init__(self, exam: Exam, isolated: bool = True) -> None:
        self.exam = exam
        self.worker = Worker(exam.target, exam.timeouts) if isolated else InProcess(exam.target)

    def examine(self, first: Task) -> Iterator[Result]:
        """The driver's own choice, then each kernel that it passed over."""
        pending, ran, jobs = [first], set[str](), frozenset[str]()
        while pending:
            task = pending.pop(0)
            if task.kernel in ran:
                continue
            began = time.monotonic()
            trace = self._run(task, jobs)
            result = self._result(task, trace, time.monotonic() - began)
            yield result
            if result.outcome != "declined":
                ran.update(use.name for use in trace.uses)
            refused = trace.ending and trace.ending.kind in REFUSALS
            if refused and self.exam.one_dtype and (other := _in_the_next_dtype(task.case)):
                pending.append(task._replace(case=other))
            if task.kernel is None:
                jobs = frozenset(trace.jobs)
                pending += [Task(task.case, name) for name in trace.rivals]

    def _run(self, task: Task, jobs: frozenset[str]) -> Trace:
        """A kernel is not asked again about jobs that it declined. Most cases bring the same."""
        if not (task.kernel and jobs):
            return self.worker.run(task)
        key = task.kernel, all_cases()[task.case].dtype, jobs
        trace = self.exam.refusals.get(key) or self.worker.run(task)
        if trace.ending and trace.ending.kind == KernelRefused.__name__:
            self.exam.refusals[key] = trace
        return trace

    def _result(self, task: Task, trace: Trace, seconds: float) -> Result:
        assert trace.ending
        case, ending = all_cases()[task.case], trace.ending
        uses = [] if ending.outcome == "declined" else list(trace.uses)
        if ending.outcome == "failed":
            uses.reverse()  # the latest is the likeliest

        def rank(use: Use) -> tuple[bool, ...]:
            helper = use.role not in ("long", "short", "absorbed")
            return use.name != task.kernel, use.fallback, use.role != case.traits.role, helper

        main = min(uses, key=rank).name if uses else task.kernel or NO_KERNEL
        if ending.kind in ("crash", "hang"):
            main = trace.latest or main
        result = Result(task.id, main, ending.outcome, ending.reason, case.dtype, uses, seconds)
        if ending.outcome == "failed":
            result.details, result.command = ending.details, self.exam.command(task)
            smallest = self._shrink(task, trace)
            result.batches = smallest.batches if smallest else trace.batches[-1:]
            result.smallest = smallest is not None
            if scenario := (smallest or trace).scenario:
                result.layers = [str(layer.spec) for layer in scenario.layers.values()]
        return result

    def _shrink(self, task: Task, failed: Trace) -> Trace | None:
        """The trace of the smallest scenario found that fails likewise, if the whole one does."""
        if failed.scenario is None or len(self.exam.shrunk) >= SHRUNK_FAILURES:
            return None
        deadline = time.monotonic() + SHRINK_SECONDS / 2 ** len(self.exam.shrunk)
        self.exam.shrunk.append(task.id)
        best, tried = None, []
        candidates = iter([failed.scenario])
        while (scenario := next(candidates, None)) and time.monotonic() < deadline:
            if scenario not in tried:
                tried.append(scenario)
                trace = self.worker.run(task._replace(scenario=scenario))
                if trace.ending and failed.ending and trace.ending.kind == failed.ending.kind:
                    best, candidates = trace, scenario.smaller()
        return best


def _in_the_next_dtype(case: str) -> str | None:
    found, order = all_cases()[case], list(DTYPES)
    if found.dtype is None or found.dtype == order[-1] or found.traits.every_dtype:
        return None
    return case.removesuffix(found.dtype) + order[order.index(found.dtype) + 1]
