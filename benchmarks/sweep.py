"""Times workloads with other tiles than the tables give, and checks each result.

    python benchmarks/sweep.py 'gqa-decode/* attention.tiles.attention_decode keys=32,64' ...

A sweep is a pattern of workloads, a function in `triton_kernels` that chooses tiles, and values
for fields of what that returns. Every combination is compiled in parallel and then timed alone.
Nothing is stored: put a winner in the table.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import product
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import hal
from hal.bench.measure import compile_column, measure_column, sized
from hal.bench.worker import Failure, Worker, compile_in_parallel
from hal.bench.workloads import Workload, choose

KERNELS = "hal_drivers.triton_kernels"
Variant = tuple[Workload, str, dict[str, int]]


def variants(sweep: str, driver: hal.Driver) -> Iterator[Variant]:
    pattern, table, *axes = sweep.split()
    resolve_name(f"{KERNELS}.{table}")
    fields = {name: values.split(",") for name, values in (axis.split("=") for axis in axes)}
    for w, values in product(choose([pattern]), product(*fields.values())):
        yield sized(w, driver), table, dict(zip(fields, map(int, values)))


def with_tiles(
    driver: hal.Driver, job: Callable[..., Any], w: Workload, table: str, fields: dict[str, int]
) -> Any:
    choose_tiles, used = resolve_name(f"{KERNELS}.{table}"), []

    def changed(*args: Any, **named: Any) -> Any:
        used.append(choose_tiles(*args, **named)._replace(**fields))
        return used[-1]

    with patch(f"{KERNELS}.{table}", changed):
        result = job(driver, w, "hal-triton")
    if not used:
        raise hal.HalError(f"{w.id} does not use {table}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--driver", default="cuda")
    parser.add_argument("--device")
    args = parser.parse_args()
    driver = hal.select(args.driver, device=args.device)
    found = [variant for sweep in args.sweeps for variant in variants(sweep, driver)]
    if not driver.emulated:
        compile_in_parallel(driver, with_tiles, [(compile_column, *each) for each in found])
    with closing(Worker(driver, isolated=not driver.emulated)) as worker:
        for w, table, fields in found:
            result = worker.run(with_tiles, measure_column, w, table, fields)
            if isinstance(result, Failure):
                said = f"FAILED: {result.reason[:100]}"
            else:
                said = "; ".join(result.check.faults) or f"{result.microseconds:.1f} us"
            print(w.id, *(f"{name}={value}" for name, value in fields.items()), said, flush=True)


if __name__ == "__main__":
    main()
