"""`hal conformance`: its verdict, its reports, and what it survives."""

import json
import os
import shlex
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

import hal
from hal.cli import app

CONV = "cuts/every_variant_through_every_phase/conv/float32"
LINEAR = "cuts/every_variant_through_every_phase/linear/float32"
SHORT_ROWS = "rows/padding_rows_anywhere/conv/float32"
FORK = "forks/forks_only_read_their_source/conv/float32"
DEVICE = "stalls/a_step_never_waits_for_the_device/conv/float32"
NO_KERNEL = "lanes/whole_rows_split_as_evenly_as_they_can"


def test_the_report_counts_fallbacks_apart_and_says_what_ran(conformance):
    run = conformance("ignored-source", CONV, LINEAR, DEVICE, NO_KERNEL, flags=["--workers", "2"])
    assert run.passed
    assert {c["id"]: (c["kernel"], c["outcome"], c["fallback"]) for c in run.cases} == {
        CONV: ("ignored-source", "passed", False),
        LINEAR: ("torch-scan", "passed", True),
        DEVICE: ("none", "declined", False),
        NO_KERNEL: ("none", "passed", False),
    }
    assert [c["reason"] for c in run.cases if "reason" in c] == ["it needs a real accelerator"]
    assert [run.counts[key] for key in ("own_kernels", "fallback", "no_kernel")] == [1, 1, 1]
    assert (run.device, run.evidence, run.versions["torch"]) == ("cpu", "device", torch.__version__)
    assert run.versions["toy_faults"] == "1"


def test_emulation_is_named_as_the_evidence(conformance, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run = conformance("cuda", CONV, flags=["--device", "cpu"])
    assert (run.passed, run.evidence, run.cases[0]["kernel"]) == (True, "emulated", "triton-conv")


def test_a_second_choice_is_tested_and_its_command_repeats_the_failure(conformance):
    run = conformance("second-choice", FORK)
    assert [(c["id"], c["kernel"], c["outcome"]) for c in run.cases] == [
        (FORK, "sound-conv", "passed"),
        (f"{FORK}@ignored-source", "ignored-source", "failed"),
    ]
    [failure] = run.failed
    assert f"to repeat: {failure['command']}" in run.text
    words = shlex.split(failure["command"])
    again = CliRunner().invoke(app, words[words.index("hal") + 1 :])
    assert again.exit_code == 1
    assert again.stdout.endswith("0 passed, 1 failed, 0 declined\n")


def test_a_kernel_for_one_head_size_and_dtype_is_reached_in_a_quick_run(conformance):
    run = conformance("picky", "every_phase/attention/", flags=["--quick", "--workers", "0"])
    assert [(c["id"].rpartition("/")[2], c["outcome"]) for c in run.cases] == [
        ("float32", "passed"),
        ("float32@base-2-lse", "declined"),
        ("bfloat16@base-2-lse", "failed"),
    ]
    assert "heads of 128 in bfloat16" in run.cases[1]["reason"]
    assert "head_dim=128" in run.failed[0]["layers"][0]


def test_a_refusal_is_remembered_only_for_the_same_jobs(conformance):
    cases = "every_phase/attention/", "every_phase/window/", "padding_rows_anywhere/attention/"
    fixed = "one_feature_on_heads_of_a_real_size/head_dim=64", "real_size/sinks"
    run = conformance("picky", *cases, *fixed, flags=["--quick", "--workers", "0"])
    outcomes = {c["id"]: c["outcome"] for c in run.cases if "bfloat16@" in c["id"]}
    assert len(outcomes) == 5
    assert ["=64" in name for name in outcomes if outcomes[name] != "failed"] == [True]


def test_a_failure_is_shrunk_to_its_smallest_batch(conformance):
    run = conformance("lost-deepest-rollback", "drafts_is_withdrawn/delta/float32")
    [failure] = run.failed
    assert failure["smallest"]
    assert [batch.partition(", slots")[0] for batch in failure["batches"]] == [
        "Batch(past=[0], new=[4]",
        "Batch(past=[1], new=[1]",
    ]
    assert f"after {failure['batches'][0]}\n" in run.text


@pytest.mark.parametrize(
    ("name", "reason"),
    [("segfault", "crashed: signal 11"), ("exit", "exited with status 0"), ("hang", "it hung")],
)
def test_a_crash_or_a_hang_fails_one_case_and_the_run_goes_on(
    conformance, monkeypatch, name, reason
):
    hang = name == "hang"
    if hang:
        monkeypatch.setattr("hal.conformance.examiner.SHRUNK_FAILURES", 0)
    run = conformance(
        name, CONV, SHORT_ROWS, flags=["--workers", 1, "--timeout", 4 if hang else 60]
    )
    first, second = run.cases
    assert (first["outcome"], first["kernel"], second["outcome"]) == ("failed", name, "passed")
    assert reason in first["reason"]
    assert name == "exit" or "toy_faults.py" in first["details"]
    assert ("new=[19, 2]" if hang else "new=[9]") in first["batches"][-1]


@pytest.mark.parametrize("name", ["lazy", "nothing"])
@pytest.mark.parametrize("only", [CONV, NO_KERNEL])
def test_a_driver_that_declines_everything_does_not_pass(conformance, name, only):
    run = conformance(name, only)
    assert not run.passed
    assert ["decline everything" in case["reason"] for case in run.failed] == [True]


def test_a_driver_without_fallbacks_declines_the_other_families(conformance):
    run = conformance("conv-alone", CONV, LINEAR)
    assert [case["outcome"] for case in run.cases] == ["passed", "declined"]
    assert "no 'long' kernel for LinearAttention" in run.cases[1]["reason"]
    assert run.passed
    assert not conformance("conv-alone", LINEAR).passed


def test_a_kernels_words_stay_text_in_the_terminal_and_in_junit(conformance, tmp_path):
    flags = ["--workers", 0, "--junit", tmp_path / "junit.xml"]
    run = conformance("shout", CONV, SHORT_ROWS, DEVICE, flags=flags)
    assert "RuntimeError: \\x1b[2J<&>" in run.text
    [suite] = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find(f"testcase[@name='{CONV}']/failure").get("message").endswith("[2J<&>")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--driver tpu", "no driver is named 'tpu'"),
        ("--driver cpu --device abacus", "not a device"),
        ("--driver cpu --only nonesuch", "no case matches 'nonesuch'"),
        ("--driver cpu --only cuts@nonesuch", "no kernel is named 'nonesuch'"),
        ("--driver cpu --preload nonesuch", "No module named 'nonesuch'"),
        ("--driver cpu --workers -1", "--workers is -1"),
        ("--driver cpu --timeout nan", "--timeout is nan"),
        ("--driver cpu --timeout 5 --workers 0", "--timeout needs a worker"),
        ("--driver cpu --json absent/report.json", "cannot write"),
        ("--driver cpu --json same --junit same", "both name"),
    ],
)
def test_bad_flags_are_refused_before_any_case(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hal.HalError, match=cause):
        CliRunner().invoke(app, ["conformance", *flags.split()], catch_exceptions=False)
    assert not list(tmp_path.iterdir())


def test_a_run_that_is_stopped_reports_what_it_has_and_does_not_pass(faults, tmp_path):
    command = [sys.executable, "-m", "hal", "conformance", "--driver", "shout", "--json", "r.json"]
    environment = os.environ | {"PYTHONPATH": str(faults)}
    with subprocess.Popen(
        [*command, "--only", "/conv/", "--workers", "1"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline().startswith("FAILED")
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    report = json.loads((tmp_path / "r.json").read_text())
    assert process.returncode and report["cases"] and not report["complete"]


def test_the_suite_fails_and_skips_as_the_command_does(python, faults, tmp_path):
    (tmp_path / "test_vendor.py").write_text(
        'import hal.conformance\ntest_kit = hal.conformance.suite("segfault", quick=True)\n'
    )
    chosen = [f"test_vendor.py::test_kit[{case}]" for case in (CONV, SHORT_ROWS, DEVICE)]
    python("-m", "pytest", "--junitxml", "junit.xml", *chosen, path=[faults], ok=False)
    [suite] = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert "to repeat: " in suite.find("testcase/failure").text
