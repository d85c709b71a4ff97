"""`hal bench`: time hal, its peers and the hardware floor in one run."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import hal
from hal.cli.files import check_writable

LOG_WIDTH = 200  # of the table when it goes to a file or a pipe


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Workloads to run, such as 'mamba2-*'. Repeatable."),
    ] = None,
    peers: Annotated[bool, typer.Option("--peers", help="Also time each installed peer.")] = False,
    skip_peer: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Peers to leave out, such as 'fla-*'. Repeatable."),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the results, after every row.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")
    ] = None,
    driver: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the best one available.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="DEV", help="Such as cuda:1.")] = None,
    precompile: Annotated[
        bool, typer.Option(help="On a GPU, first compile all kernels in parallel processes.")
    ] = True,
) -> None:
    """Time and check hal on fixed workloads, beside the hardware floor and its peers."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from hal.bench.peers import NAMES
    from hal.bench.report import Report
    from hal.bench.run import run
    from hal.bench.table import print_table
    from hal.bench.workloads import choose, matching

    workloads = choose(only or ["*"])
    if skip_peer and not peers:
        raise hal.HalError("--skip-peer needs --peers, without which no peer runs")
    wanted = set(NAMES) - matching(skip_peer or [], NAMES, "peer") if peers else set()
    for path in filter(None, (json, plot)):
        check_writable(path)
    if plot:
        if json and json.resolve() == plot.resolve():
            raise hal.HalError(f"--json and --plot both name {plot}")
        if find_spec("matplotlib") is None:
            raise hal.HalError("--plot needs matplotlib: pip install matplotlib")
        from hal.bench.plot import check_format, write_plot

        check_format(plot)
    chosen = hal.select(driver, device=device)

    log = Console(stderr=True)

    def on_row(report: Report, name: str) -> None:
        """A run that is cut short keeps the rows that it finished."""
        if json:
            report.write_json(json)
        if not log.is_terminal:  # which shows no progress bar
            cells = "  ".join(f"{k}={v}" for k, v in report.rows[name].summary().items())
            log.print(f"{name:28} {cells}", markup=False, soft_wrap=True)

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=log, transient=True) as progress:
        report = run(
            chosen, workloads, wanted, precompile=precompile, progress=progress, on_row=on_row
        )
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    print_table(report, console)
    if plot:
        write_plot(report, plot)
    if not report.passed:
        raise typer.Exit(1)
