"""The scripts beside the package run, at sizes for a CPU, and pass their own checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("examples/overlap.py --tokens 150", "lanes: 2"),
        ("benchmarks/serving.py --tiny --prompts 3 --new 4", "speed-up: "),
    ],
)
def test_a_script_runs(tmp_path, command, said):
    script, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, ROOT / script, *arguments],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert said in done.stdout
