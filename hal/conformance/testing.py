"""The kit under pytest."""

import atexit
import functools
from collections.abc import Callable

import pytest

from hal.conformance.examiner import Exam, Examiner
from hal.conformance.run import choose
from hal.conformance.trace import Task
from hal.conformance.worker import Target, Timeouts
from hal.errors import HalError


def as_test(target: Target, quick: bool, one_dtype: bool) -> Callable[..., None]:
    tasks = choose((), quick, one_dtype)
    examiner = Examiner(Exam(target, Timeouts(None), one_dtype))

    @functools.cache
    def refusal() -> str | None:
        """Why the driver does not start. One that does not is tried only once."""
        try:
            examiner.worker.facts()
        except HalError as error:
            return str(error)
        atexit.register(examiner.worker.close)  # runs before multiprocessing waits for workers
        return None

    @pytest.mark.parametrize("case", tasks, ids=[task.id for task in tasks])
    def test(case: Task, record_property: Callable[[str, object], None]) -> None:
        if reason := refusal():
            pytest.fail(reason, pytrace=False)
        results = list(examiner.examine(case))
        record_property("kernels", sorted({use.name for r in results for use in r.kernels}))
        record_property("fallback", any(result.fallback for result in results))
        if failures := [r.failure(details=True) for r in results if r.outcome == "failed"]:
            pytest.fail("\n".join(failures), pytrace=False)
        if all(result.outcome == "declined" for result in results):
            pytest.skip(str(results[0].reason))

    return test
