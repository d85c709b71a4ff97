"""Choosing cases, and running them on parallel workers."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

import hal
from hal.conformance.case import DTYPES, Case, all_cases
from hal.conformance.examiner import Examiner
from hal.conformance.report import Report, Result
from hal.conformance.trace import Task
from hal.utils.workers import in_parallel

MOST_WORKERS = 16
CASES_A_WORKER = 8  # fewer do not pay for its start
OWN_KERNEL = "kernel_choice/the_driver_has_a_kernel_of_its_own"


def choose(only: Sequence[str], quick: bool, one_dtype: bool) -> list[Task]:
    """A pattern matches an id as a glob, or is a part of it. "@kernel" after it names a kernel."""

    def kept(case: Case) -> bool:
        first = case.dtype in (None, next(iter(DTYPES))) or case.traits.every_dtype
        return (first or not one_dtype) and not (quick and case.traits.slow)

    names = [name for name, case in all_cases().items() if kept(case)]
    tasks: dict[Task, None] = {}
    for given in only or ["*"]:
        pattern, _, kernel = given.partition("@")
        found = [name for name in names if fnmatchcase(name, f"*{pattern}*")]
        if any(c in pattern for c in "*?[") or pattern in names:
            found = [name for name in found if fnmatchcase(name, pattern)]
        if not found:
            files = sorted({name.partition("/")[0] for name in names})
            narrowed = " of this shorter run" if len(names) < len(all_cases()) else ""
            raise hal.HalError(f"no case{narrowed} matches {given!r:.200}; ids start with {files}")
        tasks.update(dict.fromkeys(Task(name, kernel or None) for name in found))
    return list(tasks)


def default_workers(tasks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, MOST_WORKERS, tasks // CASES_A_WORKER))


def _lot(task: Task) -> tuple[int, object, Task]:
    """With its turn. The longest cases start first, so that none is left running alone."""
    case = all_cases()[task.case]
    if case.traits.fresh:
        return 0, task, task
    if case.id.startswith("real_shapes/"):  # these take turns on the device, so few workers will do
        return 0, case.dtype, task
    return 1, (case.arguments.get("name"), case.dtype), task


class Agenda:
    """Hands out tasks so that a worker keeps to one layer and dtype, and compiles for it alone."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        lots: dict[object, deque[Task]] = {}
        for _, key, task in sorted((_lot(task) for task in tasks), key=lambda entry: entry[0]):
            lots.setdefault(key, deque()).append(task)
        self._untouched, self._all = deque(lots.values()), list(lots.values())
        self._lock = threading.Lock()

    def take(self, lot: deque[Task]) -> tuple[Task | None, deque[Task]]:
        """The next task for a worker that is on this lot, and the lot that it is then on."""
        with self._lock:
            if not lot:
                lot = self._untouched.popleft() if self._untouched else max(self._all, key=len)
            return lot.popleft() if lot else None, lot


def run(
    first: Examiner,
    tasks: Sequence[Task],
    workers: int,
    report: Report,
    on_result: Callable[[Result], None],
    on_task: Callable[[], None],
) -> None:
    """Fill the report. If this is interrupted, it holds the cases that had ended."""
    exam, began = first.exam, time.monotonic()
    others = [Examiner(exam) for _ in range(workers - 1)]

    agenda = Agenda(tasks)

    def work(examiner: Examiner) -> Iterator[Result | None]:
        """The results of the tasks that it takes, and None after each task."""
        task, lot = agenda.take(deque())
        while task:
            yield from examiner.examine(task)
            yield None
            task, lot = agenda.take(lot)

    def keep(result: Result | None) -> None:
        if result is None:
            on_task()
        else:
            report.cases.append(result)
            on_result(result)

    try:
        for result in in_parallel([first, *others], work) if workers else work(first):
            keep(result)
        own = any(not use.fallback for result in report.cases for use in result.kernels)
        if not own and Task(OWN_KERNEL) not in tasks:  # no choice of cases lets such a driver pass
            for result in first.examine(Task(OWN_KERNEL)):
                if result.outcome == "failed":
                    keep(result)
        report.complete = True
    finally:
        for examiner in first, *others:
            examiner.worker.close()
        order = {name: index for index, name in enumerate(all_cases())}
        report.cases.sort(key=lambda result: (order[result.id.partition("@")[0]], result.id))
        report.seconds = time.monotonic() - began
