import os
import subprocess
import sys
import textwrap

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


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a plugin, as a vendor's package would be. Returns its folder."""
    modules = []

    def add(name, source, attribute="", point=None):
        module, folder = f"toy_{name}", tmp_path / name
        info = folder / f"{module}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[hal]\n{point or name} = {module}{attribute}\n")
        (folder / f"{module}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder)
        modules.append(module)
        return folder

    yield add
    for module in modules:
        sys.modules.pop(module, None)
