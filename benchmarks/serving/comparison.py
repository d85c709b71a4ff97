"""Running the engines, each in a process of its own, and reporting on them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from . import reference
from .engine import measure
from .setups import Engine, Model, Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]  # by workload
    error: float  # of its log-probabilities


def _apart(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """In a process that ends with it, and so gives back the GPU's memory."""
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def compare(
    model: Model,
    engines: Mapping[str, Engine],
    workloads: Mapping[str, Workload],
    checked: Workload,
    checkpoint: Path,
    logs: Path,
    profile: bool = False,
) -> dict[str, Result]:
    """The engines start together, and then take turns. An existing checkpoint is reused."""
    if not any(checkpoint.glob("*.safetensors")):
        _apart(reference.write_checkpoint, model.config, checkpoint).result()
    logs.mkdir(parents=True, exist_ok=True)
    running = {
        name: _apart(measure, checkpoint, engine, workloads, checked, logs / f"{name}.log", profile)
        for name, engine in engines.items()
    }
    measured = {name: future.result() for name, future in running.items()}
    answers = {name: each.answers for name, each in measured.items()}
    errors = _apart(reference.errors, checkpoint, answers).result()
    return {name: Result(each.seconds, errors[name]) for name, each in measured.items()}


def table(results: Mapping[str, Result]) -> str:
    """In Markdown. Beside another engine's time is its ratio to hal's: above 1, hal is faster."""
    workloads = list(next(iter(results.values())).seconds)
    rows = [["Engine", *workloads, "Error"], ["---", *["--:"] * (len(workloads) + 1)]]
    for engine, result in results.items():
        cells = []
        for workload, seconds in result.seconds.items():
            cell = f"{seconds:.3f} s"
            if engine != "hal" and "hal" in results:
                cell += f" ({seconds / results['hal'].seconds[workload]:.3f})"
            cells.append(cell)
        rows.append([engine, *cells, f"{result.error:.4f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
