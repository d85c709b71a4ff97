"""Allowing, forcing and forbidding kernels."""

import pytest
import torch

import hal

LIMITS = hal.Limits(rows=2, tokens=8, context=32)
ATTENTION = hal.Attention(2, 1, 16)
TOO_WIDE = hal.Mamba2(heads=1, head_dim=16, state_size=512, groups=1)  # for the Triton scans
LATENT = hal.LatentAttention(2, 32, 16, 16, 16)


@pytest.fixture
def explain():
    driver = hal.select("cuda", device=None if torch.cuda.device_count() else "cpu")

    def explain(spec, **options):
        return driver.open({"layer": spec}, LIMITS, dtype=torch.float32, **options).explain()

    return explain


def test_a_forbidden_kernel_gives_way_to_the_next(explain):
    report = explain(ATTENTION, kernels=["!triton-attention"])
    assert "long: torch-attention (fallback)" in report and "write: triton-write" in report
    assert "kernels=['!triton-attention'] forbids it" in report


def test_a_forced_kernel_takes_its_jobs_and_leaves_the_others(explain):
    report = explain(LATENT, kernels=["+torch-ragged"])
    assert "torch-ragged (fallback)" in report and "gather: triton-gather" in report
    assert ": triton-ragged" not in report


def test_a_forced_kernel_that_declines_is_a_refusal(explain):
    assert "fallback" in explain(TOO_WIDE)
    with pytest.raises(hal.HalError, match=r"512 keys wide.*forces another"):
        explain(TOO_WIDE, kernels=["+triton-scan-*"])


def test_fallbacks_can_be_forbidden(explain, monkeypatch):
    assert "triton-attention" in explain(ATTENTION, fallbacks=False)
    with pytest.raises(hal.HalError, match=r"512 keys wide.*fallbacks=False"):
        explain(TOO_WIDE, fallbacks=False)
    monkeypatch.setenv("HAL_FALLBACKS", "0")
    with pytest.raises(hal.HalError, match="HAL_FALLBACKS=0"):
        explain(TOO_WIDE)
    assert "fallback" in explain(TOO_WIDE, fallbacks=True)


def test_the_environment_names_kernels_unless_the_argument_does(explain, monkeypatch):
    monkeypatch.setenv("HAL_KERNELS", "!triton-write, !triton-attention")
    assert ": triton-" not in explain(ATTENTION).replace("merge: triton-merge", "")
    assert "fallback" not in explain(ATTENTION, kernels=["*"])


@pytest.mark.parametrize("pattern", ["tritn-*", "!tritn-*", "+tritn-*"])
def test_a_pattern_that_matches_nothing_is_refused(explain, pattern):
    with pytest.raises(hal.HalError, match=r"no kernel matches.*tritn.*triton-attention"):
        explain(ATTENTION, kernels=[pattern])


def test_a_switch_that_is_neither_on_nor_off_is_refused(explain, monkeypatch):
    with pytest.raises(hal.HalError, match="fallbacks"):
        explain(ATTENTION, fallbacks="no")
    with pytest.raises(hal.HalError, match="device_lengths"):
        explain(ATTENTION, device_lengths=1)
    monkeypatch.setenv("HAL_FALLBACKS", "never")
    with pytest.raises(hal.HalError, match="HAL_FALLBACKS is 'never'"):
        explain(ATTENTION)


def test_explain_declares_each_wait_for_device_lengths(explain):
    assert "wait" not in explain(ATTENTION, device_lengths=True)
    assert explain(LATENT, device_lengths=True).count("its steps wait") == 1
    assert "wait" not in explain(LATENT)
