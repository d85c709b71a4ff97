import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter outside the checkout, and returns what it printed."""

    def run(*args, path=(), ok=True, **changes):
        env = {**os.environ, "OMP_NUM_THREADS": "1", **changes}
        env["PYTHONPATH"] = os.pathsep.join([*map(str, path), env.get("PYTHONPATH", "")])
        env = {name: value for name, value in env.items() if value is not None}
        done = subprocess.run(
            [sys.executable, *map(str, args)], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done.stdout if ok else done.stderr

    return run
