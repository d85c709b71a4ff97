"""`hal bench` as a user runs it."""

import json
import os
from contextlib import closing
from io import StringIO

import pytest
from rich.console import Console
from typer.testing import CliRunner

import hal
from hal.bench import run
from hal.bench.check import Check
from hal.bench.floor import Ceilings
from hal.bench.measure import Measurement
from hal.bench.plot import write_plot
from hal.bench.report import Report, Row
from hal.bench.table import print_table
from hal.bench.worker import Failure, Worker
from hal.bench.workloads import choose
from hal.cli import app


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--driver", "cpu", *map(str, arguments)])


def test_a_run_prints_a_table_and_writes_json_and_a_plot(tmp_path):
    data, plot = tmp_path / "times.json", tmp_path / "times.png"
    only = "--only", "conv-*", "--only", "mla-decode/*h16"
    result = bench(*only, "--peers", "--json", data, "--plot", plot)
    assert result.exit_code == 0, result.output
    for said in ("wall clock", "Sizes are reduced", "peers are left out", "both projections"):
        assert said in result.stdout
    rows = json.loads(data.read_text())["microseconds"]
    assert list(rows) == ["conv-prefill/8x2048", "conv-decode/b256", "mla-decode/b64-h16"]
    assert all(list(row) == ["floor", "hal"] and row["hal"] > 0 for row in rows.values())
    assert all(name in result.stdout for name in rows)
    assert json.loads(data.read_text())["evidence"]["mla-decode/b64-h16"]["hal"][
        "whole_call_microseconds"
    ]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_and_a_crash_fail_the_run_but_spare_other_rows(tmp_path, monkeypatch):
    def crash(*_, **__):
        raise RuntimeError("no [such] kernel")

    def zeros(*arguments, out, original=hal.Step.causal_conv):
        return original(*arguments, out=out).zero_()

    monkeypatch.setattr(hal.Step, "causal_conv", zeros)
    monkeypatch.setattr(hal.Step, "ragged_attention", crash)
    data = tmp_path / "times.json"
    only = "--only", "conv-decode/*", "--only", "mla-context/*", "--only", "gqa-decode/b1x*"
    result = bench(*only, "--json", data)
    assert result.exit_code == 1
    assert "FAILED conv-decode/b256 hal: wrong result: output error 1.0e+00" in result.stdout
    assert "RuntimeError: no [such] kernel" in result.stdout
    written = json.loads(data.read_text())
    wrong, crashed, spared = (row["hal"] for row in written["microseconds"].values())
    assert wrong.startswith("failed: wrong result")
    assert crashed.startswith("failed: RuntimeError")
    assert spared > 0
    assert written["passed"] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "conv-*", "--only", "mamba3-*"], "no workload matches 'mamba3-*'"),
        (["--peers", "--skip-peer", "flush*"], "no peer matches 'flush*'"),
        (["--skip-peer", "fa3"], "--skip-peer needs --peers"),
        (["--json", "missing/times.json"], "cannot write"),
        (["--plot", "."], "cannot write"),
        (["--json", "times.json", "--plot", "times.txt"], "its suffix must be"),
        (["--json", "times.png", "--plot", "times.png"], "both name"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "run", lambda *_, **__: pytest.fail("the run began"))
    result = bench(*arguments)
    assert isinstance(result.exception, hal.HalError)
    assert message in str(result.exception)
    assert list(tmp_path.iterdir()) == []


def test_hal_is_compared_with_the_fastest_peer_that_ran(tmp_path):
    cells = {
        "hal": Measurement(200, 1, Check({"output": 2e-3, "state": 1e-3}, 5e-3, True)),
        "slow": Measurement(900, 1),
        "fast": Measurement(500, 1),
        "broken": Failure.of(ImportError("no such module")),
    }
    report = Report("card", "cuda", False, False, "timer", Ceilings(1, 1), {}, [])
    report.rows["w"] = Row(100, cells)
    text = StringIO()
    print_table(report, Console(file=text, width=200))
    [line] = (line for line in text.getvalue().splitlines() if line.startswith("| w "))
    assert [cell.strip() for cell in line.split("|")[2:-1]] == [
        *("100", "200", "2.00", "2.0e-03", "1.0e-03"),
        *("2.50", "fast 500, slow 900, broken FAILED"),
    ]
    assert report.passed
    write_plot(report, tmp_path / "times.svg")
    assert "500 µs, fast" in (tmp_path / "times.svg").read_text()


def test_each_shape_is_compiled_once_with_the_slow_compilers_first():
    columns = "hal", "fa3", "vllm-triton", "flashinfer-fa2"
    jobs = run.compile_order([(w, column) for w in choose(["gqa-decode/*"]) for column in columns])
    assert [column for _, column in jobs] == ["flashinfer-fa2", "vllm-triton", "hal"]


class Exit:
    """Ends the process that unpickles it, as a crash in a kernel's library would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_worker_outlives_its_child():
    with closing(Worker(hal.select("cpu"), isolated=True)) as worker:
        assert isinstance(worker.run(getattr, Exit()), Failure)
        assert "AttributeError" in worker.run(getattr, "absent").reason
        assert worker.run(getattr, "name") == "cpu"
