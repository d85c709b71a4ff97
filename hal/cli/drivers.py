"""`hal drivers`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hal
from hal.cli.text import printable


def drivers(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List every driver, best first, and why any cannot run here."""
    found = hal.drivers()
    if as_json:
        print(json.dumps([asdict(status) for status in found]))
        return
    table = Table("name", "available", "reason", box=None, pad_edge=False)
    for status in found:
        cells = status.name, "yes" if status.available else "no", status.reason or ""
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console().print(table)
