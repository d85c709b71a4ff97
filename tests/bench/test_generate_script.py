"""The benchmark of `custom_generate`, on tiny models."""

import json
from pathlib import Path

import pytest

pytest.importorskip("transformers")


def test_it_times_and_checks_both_sides(python, tmp_path):
    arguments = ["qwen3.5-4b", "nemotron-h-4b", "--tiny", "--repeats", 1, "--json", "out.json"]
    root = Path(__file__).parents[2]
    printed = python("-m", "benchmarks.generate", *arguments, path=[root])
    report = json.loads((tmp_path / "out.json").read_text())
    assert printed.count("times as fast") == 4
    for name in arguments[:2]:
        assert "mamba_ssm" in report[name]["baseline"]
        assert [each["agrees"] for each in report[name]["results"]] == [True, True]
