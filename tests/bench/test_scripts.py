"""The scripts beside the package run, at sizes for a CPU, and pass their own checks."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_overlap_example_runs(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/overlap.py", "--tokens", "150"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "lanes: 2" in done.stdout
