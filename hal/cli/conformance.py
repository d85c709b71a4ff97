"""`hal conformance`: hold a driver to the contract."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from hal.cli.files import check_writable
from hal.cli.text import printable
from hal.errors import HalError, require_int
from hal.plugins.versions import versions

MOST_WORKERS = 256
LONGEST_TIMEOUT = 86400


def conformance(
    driver: Annotated[str, typer.Option(metavar="NAME", help="As `hal drivers` lists it.")],
    device: Annotated[
        str | None, typer.Option(metavar="DEV", help="Such as cuda:1; cpu emulates a driver.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Leave out the slow cases. Implies --one-dtype.")
    ] = False,
    one_dtype: Annotated[
        bool, typer.Option("--one-dtype", help="Run a case in the first dtype that a kernel takes.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A glob for ids, or a part of one. Repeatable."),
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="The same, as XML.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes: by default one a core; 0 for a debugger."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The silence that counts as a hang.")
    ] = None,
    preload: Annotated[
        str | None, typer.Option(metavar="MODULE", help="Import this first, such as an emulation.")
    ] = None,
) -> None:
    """Hold a driver to the contract: every kernel that it offers, in every dtype."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from hal.conformance.examiner import Exam, Examiner, settings
    from hal.conformance.report import Report, Result
    from hal.conformance.run import choose, default_workers, run
    from hal.conformance.worker import Target, Timeouts

    one_dtype = one_dtype or quick
    tasks = choose(only or (), quick, one_dtype)
    count = default_workers(len(tasks)) if workers is None else workers
    _check(driver, count, timeout, json, junit)
    exam = Exam(Target(driver, device, preload), Timeouts(timeout), one_dtype)
    first = Examiner(exam, isolated=count > 0)
    options = {"quick": quick, "one_dtype": one_dtype, "only": only or [], "preload": preload}
    try:
        facts = first.worker.facts()
        for name in {task.kernel for task in tasks} - {None, *facts["kernels"]}:
            raise HalError(f"no kernel is named {name!r:.80}; there are {facts['kernels']}")
    except BaseException:
        first.worker.close()
        raise
    report = Report(facts | {"versions": versions(), "options": options, "settings": settings()})

    def on_result(result: Result) -> None:
        if result.outcome == "failed":
            print(printable(result.failure(details=len(tasks) == 1)), flush=True)

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    log = Console(stderr=True)
    shown = log.is_terminal and count > 0 and Console().is_terminal
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with Progress(*columns, console=log, transient=True, disable=not shown) as progress:
            bar = progress.add_task("cases", total=len(tasks))
            run(first, tasks, count, report, on_result, lambda: progress.advance(bar))
    finally:
        print(printable(report.summary()), flush=True)
        for path, form in (json, report.as_json), (junit, report.as_junit):
            if path:
                path.write_text(form(), encoding="utf-8")
        signal.signal(signal.SIGTERM, before)
    if report.objection:
        raise typer.Exit(1)


def _interrupt(number: int, frame: object) -> None:
    """End the run as Ctrl-C does, with a report. `timeout` sends its signal twice."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _check(
    driver: str, workers: int, timeout: float | None, json: Path | None, junit: Path | None
) -> None:
    if not driver:
        raise HalError("--driver needs a name; `hal drivers` lists them")
    require_int("--workers", workers, 0, MOST_WORKERS)
    if timeout is not None:
        if not 0 < timeout <= LONGEST_TIMEOUT:
            raise HalError(f"--timeout is {timeout}, and must be above 0, up to {LONGEST_TIMEOUT}")
        if not workers:
            raise HalError("--timeout needs a worker to stop, and --workers is 0")
    for path in filter(None, (json, junit)):
        check_writable(path)
    if json and junit and json.resolve() == junit.resolve():
        raise HalError(f"--json and --junit both name {json}")
