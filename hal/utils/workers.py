"""Child processes, for work that may crash, hang or break a device's context."""

import contextlib
import faulthandler
import multiprocessing
import os
import queue
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
W = TypeVar("W")
LOST = EOFError, OSError  # what a pipe raises when its other end has died
OUTPUT_CHARACTERS = 3000  # of what a child printed


class Child:
    """A process that runs `serve(pipe, *arguments)`. What it prints is kept for `printed`."""

    def __init__(self, serve: Callable[..., None], *arguments: Any) -> None:
        # Forked from a server that has imported torch and no more, a child starts at once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._output = tempfile.NamedTemporaryFile(prefix="hal-worker-")  # noqa: SIM115
        self.pipe, theirs = context.Pipe()
        given = serve, (theirs, *arguments), dict(os.environ), self._output.name
        self._process = context.Process(target=_begin, args=given)
        self._process.start()
        theirs.close()

    def kill(self) -> None:
        """This may come from another thread, which then finds the pipe lost."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.join(10)
        self.pipe.close()
        self._output.close()

    def print_stack(self) -> None:
        """The child prints where it is, and the signal then ends it."""
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        self._process.join(1)

    def cause_of_death(self) -> str:
        self._process.join(10)
        code = self._process.exitcode
        if code is not None and code < 0:
            return f"signal {-code}, {signal.strsignal(-code)}"
        return f"the process exited with status {code}"

    def printed(self) -> str:
        text = Path(self._output.name).read_text(errors="replace").strip()
        return text.partition("\nExtension modules:")[0][-OUTPUT_CHARACTERS:]

    def forget_printed(self) -> None:
        self._output.truncate(0)


def in_parallel(workers: Sequence[W], work: Callable[[W], Iterable[T]]) -> Iterator[T]:
    """What `work(worker)` yields for all workers, as it comes. Each has a thread to wait in."""
    inbox: queue.SimpleQueue[tuple[T] | Exception | None] = queue.SimpleQueue()
    stopped = threading.Event()

    def drain(worker: W) -> None:
        try:
            for result in work(worker):
                if stopped.is_set():
                    break
                inbox.put((result,))
            inbox.put(None)
        except Exception as error:
            inbox.put(error)

    for worker in workers:
        threading.Thread(target=drain, args=[worker], daemon=True).start()
    try:
        for _ in workers:
            while (message := inbox.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                yield message[0]
    finally:
        stopped.set()


def _begin(
    serve: Callable[..., None],
    arguments: tuple[Connection, ...],
    environment: dict[str, str],
    output: str,
) -> None:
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
    with contextlib.suppress(EOFError):
        serve(*arguments)


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
