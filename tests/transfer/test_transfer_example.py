import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefill_decode.py"


def test_two_processes_give_the_log_probabilities_of_one(tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, EXAMPLE], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    sent, decoded, compared = done.stdout.splitlines()
    assert sent.startswith("prefill: 150 tokens") and decoded.startswith("decode: [")
    assert float(compared.split()[-1]) < 1e-4
