"""The `hal` command."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from hal.cli.bench import bench
from hal.cli.conformance import conformance
from hal.cli.doctor import doctor
from hal.cli.drivers import drivers
from hal.cli.generate import generate
from hal.cli.plan import plan
from hal.cli.text import printable
from hal.errors import HalError
from hal.plugins.discovery import DISTRIBUTION

app = typer.Typer(
    help="KV caches, state caches and sequence-mixer kernels for any chip.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hal {metadata.version(DISTRIBUTION)}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show hal's version."
        ),
    ] = False,
) -> None:
    """Only `--version` comes before a command, and its callback has acted on it."""


for command in generate, plan, drivers, doctor, bench, conformance:
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="hal")
    except HalError as error:
        print(f"hal: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
