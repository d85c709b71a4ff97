"""A whole run: choose the columns, compile them in parallel, then time each alone."""

import platform
from collections.abc import Callable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from importlib import metadata
from importlib.util import find_spec

import torch
from rich.progress import Progress

import hal
from hal.bench import floor, timer
from hal.bench.measure import COLUMNS, compile_column, is_reduced, measure_column, sized
from hal.bench.peers import PEERS
from hal.bench.report import Report, Row
from hal.bench.worker import Failure, Worker, compile_in_parallel
from hal.bench.workloads import Workload

DISTRIBUTIONS = ("inference-hal", "torch", "triton", "vllm", "flashinfer-python", "fla-core")

Job = tuple[Workload, str]  # a workload and a column


def run(
    driver: hal.Driver,
    workloads: Sequence[Workload],
    peers: set[str],
    *,
    precompile: bool,
    progress: Progress,
    on_row: Callable[[Report, str], None],
) -> Report:
    """Time `workloads` with hal and the named peers. `on_row` hears of each finished row."""
    workloads = [sized(w, driver) for w in workloads]
    notes = _method_notes(driver, workloads)
    columns = {w.id: _columns(driver, w, peers, notes) for w in workloads}
    jobs = [(w, column) for w in workloads for column in columns[w.id]]
    if precompile and timer.uses_graphs(driver.device):
        distinct = compile_order(jobs)
        compiling = progress.add_task("compiling", total=len(distinct))
        compile_in_parallel(driver, compile_column, distinct, lambda: progress.advance(compiling))

    task = progress.add_task("measuring the floor", total=len(jobs))
    with closing(Worker(driver, isolated=driver.device.type != "cpu")) as worker:
        machine = worker.run(_machine)
        if isinstance(machine, Failure):
            raise hal.HalError(f"cannot measure the floor on {driver.device}: {machine.reason}")
        card, ceilings = machine
        method = timer.describe(driver.device)
        report = Report(
            card,
            driver.name,
            driver.emulated,
            is_reduced(driver),
            method,
            ceilings,
            _versions(),
            notes,
        )
        for w in workloads:
            row = report.rows[w.id] = Row(ceilings.floor(w))
            for column in columns[w.id]:
                progress.update(task, description=f"{w.id} {column}")
                row.cells[column] = worker.run(measure_column, w, column)
                progress.advance(task)
            on_row(report, w.id)
    return report


def _machine(driver: hal.Driver) -> tuple[str, floor.Ceilings]:
    if driver.device.type == "cpu":
        card = f"{platform.machine()} CPU"
    else:
        card = torch.get_device_module(driver.device).get_device_name(driver.device)
    return card, floor.ceilings(driver.device)


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in DISTRIBUTIONS}
    return {name: package.version for name, package in found.items() if package}


def _method_notes(driver: hal.Driver, workloads: Sequence[Workload]) -> list[str]:
    notes = []
    if is_reduced(driver):
        notes.append("Sizes are reduced for a CPU: they are not those in the workloads' names.")
    if driver.emulated:
        notes.append("The driver is emulated: these times say nothing about its hardware.")
    if any(w.recurrent and w.layer != "conv" and w.phase != "prefill" for w in workloads):
        notes.append(
            "In decode and verify from a ring, a sample is the mean of as many consecutive"
            " steps as the ring has cells, so folds count. The floor there reads and writes the"
            " whole state, so a ring can go below it."
        )
    if any(w.family == "mla-decode" or w.layer in ("gqa", "select", "sparse") for w in workloads):
        notes.append(
            "Attention is timed alone, as the peers are. In brackets is the whole call, with the"
            " cache write and, in mla-decode, both projections."
        )
    return notes


def _columns(driver: hal.Driver, w: Workload, peers: set[str], notes: list[str]) -> list[str]:
    """The columns that can run here. Adds to `notes` why a wanted peer cannot."""
    columns = [
        column
        for column, patterns in COLUMNS.items()
        if patterns is None
        or any(fnmatchcase(k.name, pattern) for k in driver.kernels() for pattern in patterns)
    ]
    for name, peer in PEERS[w.family].items():
        if name not in peers:
            continue
        if driver.device.type != "cuda":
            note = "The peers are left out: they need a CUDA device."
        elif find_spec(peer.package) is None:
            note = f"The peers from {peer.package} are left out: it is not installed."
        else:
            columns.append(name)
            continue
        if note not in notes:
            notes.append(note)
    return columns


def compile_order(jobs: Sequence[Job]) -> list[Job]:
    """One job for each shape and column that compiles, the slow compilers first."""
    distinct: dict[tuple[object, ...], Job] = {}
    for w, column in jobs:
        if column in COLUMNS or PEERS[w.family][column].compiles:
            distinct.setdefault((w.family, *w.shape.values(), column), (w, column))

    def rank(job: Job) -> tuple[bool, bool]:
        # `hal` mostly shares its kernels with `hal-triton`, and finds them cached if it goes last.
        return not job[1].startswith(("flashinfer", "vllm-chunk")), job[1] == "hal"

    return sorted(distinct.values(), key=rank)
