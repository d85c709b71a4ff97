"""benchmarks/state_accuracy.py, at its sizes for a CPU."""

import runpy
from itertools import count
from pathlib import Path

import pytest

import hal

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "state_accuracy.py"


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(SCRIPT))["main"]


def test_every_section_passes(main, capsys):
    assert main(["--driver", "cpu"]) == 0
    table = capsys.readouterr().out
    for said in ("reduced sizes", "lightning, float16 state", "3 of 3", "workspace", "time of"):
        assert said in table


def test_a_result_that_drifts_fails_both_accuracy_and_repeats(main, monkeypatch, capsys):
    right, calls = hal.Step.mamba2, count(1)

    def drifting(*args, **named):
        return right(*args, **named).mul_(1 + next(calls) / 50)

    monkeypatch.setattr(hal.Step, "mamba2", drifting)
    assert main(["--driver", "cpu", "--only", "accuracy", "--only", "repeats"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert all("mamba2" in line for line in failed)
    assert sum("float32 state" in line for line in failed) == 6
    assert sum("1 of 3" in line for line in failed) == 4
