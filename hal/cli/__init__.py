"""The `hal` command."""

import sys

import typer

from hal.cli.bench import bench
from hal.cli.conformance import conformance
from hal.cli.doctor import doctor
from hal.cli.drivers import drivers
from hal.cli.generate import generate
from hal.cli.plan import plan
from hal.cli.text import printable
from hal.errors import HalError

app = typer.Typer(
    help="KV caches, state caches and sequence-mixer kernels for any chip.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in generate, plan, drivers, doctor, bench, conformance:
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="hal")
    except HalError as error:
        print(f"hal: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
