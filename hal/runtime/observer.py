"""Following what runtimes choose and do, as the conformance kit does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hal.batch import Batch
from hal.limits import Bucket
from hal.ops.base import Spec
from hal.plugins.discovery import offered_kernels
from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel, Setup


@dataclass(frozen=True)
class Decision:
    """One kernel got one job."""

    kernel: Kernel[Spec]
    fallback: bool
    backup: bool  # it serves only if the kernel before it declines the caches
    declined: dict[type[Kernel[Any]], str]  # the better kernels, each with its reason
    allowed: Sequence[type[Kernel[Any]]]  # all that are made for the job, less those ruled out
    depth: int  # 0 for a layer's own jobs, and one more for each kernel that asked for a helper


class Observer:
    """The runtimes that are opened inside `with observing(observer)` call it, all their life.

    This one does what a runtime does unobserved.
    """

    def offered_kernels(self, driver: Driver) -> Sequence[type[Kernel[Any]]]:
        """Those that other plugins have for this driver."""
        return offered_kernels(driver)

    def rank(self, kernels: Sequence[type[Kernel[Any]]]) -> Sequence[type[Kernel[Any]]]:
        """All candidates, in the order in which they are to be asked."""
        return kernels

    def preparing(self) -> AbstractContextManager[object]:
        """Around `open` and `bind`, where kernels may compile."""
        return nullcontext()

    def offering(self, setup: Setup[Spec]) -> None:
        """Before any kernel is asked about a job."""

    def chose(self, decision: Decision) -> Kernel[Spec]:
        """Returns the kernel to use: the decision's, or a `Wrapper` of it."""
        return decision.kernel

    def opened(self) -> None:
        """After a runtime has chosen all of its kernels."""

    def planning(self, batch: Batch, bucket: Bucket | None) -> None:
        """Before a batch is checked."""


NOBODY = Observer()
_current = ContextVar("observer", default=NOBODY)


def current_observer() -> Observer:
    return _current.get()


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _current.set(observer)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def preparing(observer: Observer) -> Iterator[None]:
    """A runtime that a kernel opens meanwhile, to try itself out, is not observed."""
    with observer.preparing(), observing(NOBODY):
        yield
