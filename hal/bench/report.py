"""A run's results, and their JSON form."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.bench.floor import Ceilings
from hal.bench.measure import COLUMNS, Measurement
from hal.bench.worker import Failure


@dataclass
class Row:
    floor: float
    cells: dict[str, Measurement | Failure] = field(default_factory=dict)

    @property
    def faults(self) -> dict[str, str]:
        """Why a column has no time: it raised, or its result was wrong."""
        faults = {}
        for column, cell in self.cells.items():
            if isinstance(cell, Failure):
                faults[column] = cell.reason
            elif cell.check and cell.check.faults:
                faults[column] = "wrong result: " + "; ".join(cell.check.faults)
        return faults

    @property
    def times(self) -> dict[str, float]:
        return {
            column: cell.microseconds
            for column, cell in self.cells.items()
            if isinstance(cell, Measurement) and column not in self.faults
        }

    @property
    def peers(self) -> dict[str, float]:
        """Fastest first."""
        ranked = sorted(self.times.items(), key=lambda item: item[1])
        return {column: time for column, time in ranked if column not in COLUMNS}

    def summary(self) -> dict[str, float | str]:
        times, faults = self.times, self.faults
        return {"floor": round(self.floor, 1)} | {
            column: round(times[column], 1)
            if column in times
            else f"failed: {faults[column]}"[:160]
            for column in self.cells
        }


@dataclass
class Report:
    card: str
    driver: str
    emulated: bool
    reduced: bool  # the workloads' sizes
    timer: str
    ceilings: Ceilings
    versions: dict[str, str]
    notes: list[str]
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether hal ran everything, and rightly. A peer's failure is only reported."""
        return not any(column in COLUMNS for row in self.rows.values() for column in row.faults)

    @property
    def title(self) -> str:
        remarks = ["emulated"] * self.emulated + ["reduced sizes"] * self.reduced
        return ", ".join([self.card, f"driver {self.driver}", *remarks])

    def write_json(self, path: Path) -> None:
        data = {
            "card": self.card,
            "microseconds": {name: row.summary() for name, row in self.rows.items()},
            "passed": self.passed,
            "driver": self.driver,
            "emulated": self.emulated,
            "reduced": self.reduced,
            "timer": self.timer,
            "tflop_per_second": self.ceilings.flops / 1e6,
            "terabytes_per_second": self.ceilings.bytes / 1e6,
            "versions": self.versions,
            "notes": self.notes,
            "evidence": {
                name: {column: _evidence(cell) for column, cell in row.cells.items()}
                for name, row in self.rows.items()
            },
        }
        path.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n")


def _evidence(cell: Measurement | Failure) -> dict[str, Any]:
    if isinstance(cell, Failure):
        return {"traceback": cell.traceback}
    data: dict[str, Any] = {"microseconds": cell.microseconds, "steps_per_sample": cell.window}
    if cell.whole:
        data["whole_call_microseconds"] = cell.whole
    if cell.check:
        errors = {k: e if math.isfinite(e) else str(e) for k, e in cell.check.errors.items()}
        data |= {"errors": errors, "bound": cell.check.bound, "finite": cell.check.finite}
        data["explain"] = cell.explain
    return data
