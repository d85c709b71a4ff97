"""One cell of the table: one workload, run by hal or by one peer.

To time hal alone from Python, say while sweeping tiles:

    measure("mamba2-prefill/8x2048").microseconds
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import hal
from hal.bench import timer
from hal.bench.attention import Attending, attending
from hal.bench.check import Check
from hal.bench.draw import Draw
from hal.bench.mixers import mixer_for
from hal.bench.peers import PEERS
from hal.bench.sparse import Selecting, Sparse
from hal.bench.state import Sequences, ring_cells
from hal.bench.workloads import Workload, named

# hal's columns, with the kernels that each may use.
COLUMNS: dict[str, list[str] | None] = {"hal": None, "hal-triton": ["triton-*"]}


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    window: int  # consecutive steps that each sample is the mean of
    check: Check | None = None
    explain: str | None = None
    whole: float | None = None  # microseconds, with the cache write and MLA's projections


def is_reduced(driver: hal.Driver) -> bool:
    return driver.device.type == "cpu"


def sized(w: Workload, driver: hal.Driver) -> Workload:
    return w.reduced() if is_reduced(driver) else w


def measure(
    workload: str | Workload,
    driver: hal.Driver | None = None,
    *,
    kernels: Sequence[str] | None = None,
    check: bool = True,
) -> Measurement:
    """Time hal on a workload, in a new runtime. One given by name is sized to the device."""
    driver = driver or hal.select()
    w = sized(named(workload), driver) if isinstance(workload, str) else workload
    subject = _subject(w, driver, kernels)
    window = subject.cells if isinstance(subject, Sequences) else 1
    time = timer.microseconds(subject.trial(), driver.device, window)
    checked, whole = subject.check() if check else None, None
    if isinstance(subject, Attending) and (trial := subject.whole_trial()):
        whole = timer.microseconds(trial, driver.device)
        checked = subject.check() if checked and not checked.faults else checked
    return Measurement(time, window, checked, subject.runtime.explain(), whole)


def measure_column(driver: hal.Driver, w: Workload, column: str) -> Measurement:
    if column in COLUMNS:
        return measure(w, driver, kernels=COLUMNS[column])
    peer = PEERS[w.family][column].contender(w, Draw(driver.device))
    window = peer.window or 1
    if w.recurrent and not peer.window:  # its replays are alike, but the statistic stays the same
        window = ring_cells(w, mixer_for(w, Draw(driver.device)), driver)
    time = timer.microseconds(peer.trial, driver.device, window)
    return Measurement(time, window, peer.check() if peer.check else None)


def compile_column(driver: hal.Driver, w: Workload, column: str) -> None:
    """Leave a column's kernels in the compilers' caches on disk."""
    if column in COLUMNS:
        _subject(w, driver, COLUMNS[column])  # opening compiles
    else:
        PEERS[w.family][column].contender(w, Draw(driver.device)).trial.once()
    torch.get_device_module(driver.device).synchronize(driver.device)


def _subject(
    w: Workload, driver: hal.Driver, kernels: Sequence[str] | None
) -> Sequences | Attending:
    if w.recurrent:
        return Sequences(w, mixer_for(w, Draw(driver.device)), driver, kernels)
    subjects = {"select": Selecting, "sparse": Sparse}
    return subjects.get(w.layer, attending)(w, driver, kernels)
