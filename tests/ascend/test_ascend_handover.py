"""Prefill in one process on emulated `ascend`, and decode in another on `cpu`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch

import hal
from hal.cache.envelope import sealed

from .half_of_a_request import DECODE, PREFILL, TOKENS, Server

# The tiny families, with the head sizes that the vendor's operators serve.
WIDENED = {
    "nemotron_h": {"head_dim": 128},
    "deepseek_v3": {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "head_dim": 64,
        "v_head_dim": 128,
    },
}


def run(half, checkpoint, folder):
    command = [sys.executable, "-m", "ascend.half_of_a_request", half, checkpoint, folder]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=env, check=True)
    return torch.load(folder / f"{half}.pt")


@pytest.mark.parametrize("family", WIDENED)
def test_two_processes_give_the_log_probabilities_of_one(
    tmp_path_factory, tmp_path, monkeypatch, family
):
    config = tiny_models.CONFIGS[family] | WIDENED[family]
    monkeypatch.setitem(tiny_models.CONFIGS, f"{family}-wide", config)
    checkpoint = tiny_models.saved(tmp_path_factory, f"{family}-wide")

    prefill = run("prefill", checkpoint, tmp_path)
    decoded = run("decode", checkpoint, tmp_path)
    fallbacks = {line.split()[-2] for line in prefill["explain"].splitlines() if "(fall" in line}
    assert fallbacks == ({"torch-conv", "torch-scan"} if family == "nemotron_h" else set())
    assert len(prefill["calls"]) == (2 if family == "nemotron_h" else 4)

    single = Server(checkpoint, hal.select("cpu"), page_size=16).logprobs(PREFILL + DECODE)
    exact = tiny_models.oracle(checkpoint, TOKENS[:1], [*TOKENS[1:], 0])
    empty, sent = (
        Server(checkpoint, hal.select("cpu"), page_size=24),
        torch.load(tmp_path / "cache.pt"),
    )
    zeros = {key: torch.zeros_like(tensor) for key, tensor in sent.items() if "/" in key}
    empty.runtime.import_sequence(sealed(sent | zeros), **empty.place)
    forgetful = empty.logprobs(DECODE)
    cut = len(prefill["logprobs"])
    # Rounding is what bfloat16 costs the single process, against transformers in float32.
    rounding = (single - exact).square().mean().sqrt()
    halves = {"prefill": prefill["logprobs"] - single[:cut], "decode": decoded - single[cut:]}
    errors = {half: difference.square().mean().sqrt() for half, difference in halves.items()}
    lost = (forgetful - single[cut:]).square().mean().sqrt()
    print(f"rms: {errors}, rounding {rounding:.4f}, without the cache {lost:.4f}")
    assert max(errors.values()) <= rounding
    assert lost > 10 * rounding, "the cache matters too little for this test to mean anything"
