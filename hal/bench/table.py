"""A run's results as a table."""

from rich import box
from rich.console import Console
from rich.table import Table

from hal.bench.measure import COLUMNS, Measurement
from hal.bench.report import Report, Row


def print_table(report: Report, console: Console) -> None:
    rows = report.rows.values()
    ours = [column for column in COLUMNS if any(column in row.cells for row in rows)]
    with_peers = any(column not in COLUMNS for row in rows for column in row.cells)

    table = Table(box=box.MARKDOWN, show_edge=True)
    table.add_column("Workload", overflow="fold")
    for heading in ("Floor", *ours, "hal / floor", "Output error", "State error"):
        table.add_column(heading, justify="right", overflow="fold")
    if with_peers:
        for heading in ("Fastest peer / hal", "Peers"):
            table.add_column(heading, overflow="fold")
    for name, row in report.rows.items():
        cells = [_time(row.floor), *(_cell(row, column) for column in ours)]
        cells += [_ratio(row.times.get("hal"), row.floor), *_errors(row)]
        table.add_row(name, *cells, *(_peers(row) if with_peers else ()))

    rates = f"{report.ceilings.flops / 1e6:.3g} TFLOP/s, {report.ceilings.bytes / 1e6:.3g} TB/s"
    lines = [f"{report.title}: {rates}", f"Microseconds, {report.timer}."]
    console.print(*lines, sep="\n", markup=False, soft_wrap=True)
    console.print(table)
    faults = [
        f"FAILED {name} {column}: {why}"
        for name, row in report.rows.items()
        for column, why in row.faults.items()
    ]
    for line in (*report.notes, *faults):
        console.print(line, markup=False, soft_wrap=True)


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _ratio(above: float | None, below: float | None) -> str:
    return f"{above / below:.2f}" if above and below else ""


def _cell(row: Row, column: str) -> str:
    cell = row.cells[column]
    if column in row.faults or not isinstance(cell, Measurement):
        return "[red]FAILED[/]"
    return _time(cell.microseconds) + (f" ({_time(cell.whole)})" if cell.whole else "")


def _errors(row: Row) -> list[str]:
    """The worst over hal's columns."""
    ours = (row.cells.get(column) for column in COLUMNS)
    checks = [cell.check for cell in ours if isinstance(cell, Measurement) and cell.check]
    found = ([c.errors[name] for c in checks if name in c.errors] for name in ("output", "state"))
    return [f"{max(errors):.1e}" if errors else "" for errors in found]


def _peers(row: Row) -> list[str]:
    names = [*row.peers, *(column for column in row.faults if column not in COLUMNS)]
    speedup = _ratio(min(row.peers.values(), default=None), row.times.get("hal"))
    return [speedup, ", ".join(f"{name} {_cell(row, name)}" for name in names)]
