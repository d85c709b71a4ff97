import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from hal.cli import app


@pytest.fixture
def faults(install):
    """The folder of the installed plugin."""
    here = Path(__file__).parent
    folder = install("faults", (here / "plugin.py").read_text())
    shutil.copy(here / "faults.py", folder)
    return folder


@pytest.fixture
def conformance(faults, tmp_path, monkeypatch):
    """Runs the command, and returns its report with its text."""
    monkeypatch.setattr("hal.conformance.examiner.SHRINK_SECONDS", 600)  # however busy the machine

    def run(driver, *only, flags=("--workers", "0")):
        file = tmp_path / "report.json"
        patterns = [word for pattern in only for word in ("--only", pattern)]
        arguments = ["conformance", "--driver", driver, *patterns, *flags, "--json", file]
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        report = json.loads(file.read_text())
        failed = [case for case in report["cases"] if case["outcome"] == "failed"]
        assert done.exit_code == (not report["passed"])
        return SimpleNamespace(**report, text=done.stdout, failed=failed)

    return run
