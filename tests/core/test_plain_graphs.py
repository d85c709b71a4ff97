"""The plain-torch state kernels replay from a real graph."""

import random
from dataclasses import replace

import pytest
import torch

import hal
from hal.conformance.cases.graphs import Replay
from hal.conformance.harness import CATALOGUE, LIMITS, PAD, STATEFUL, Rig, Row, assert_close

KERNELS = ["triton-write", "triton-attention", "triton-merge", "torch-*"]
BUCKETS = {"decode": hal.Bucket(4, 4, 1), "verify": hal.Bucket(4, 16, 4)}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_hybrid_replays_with_eager_results(dtype):
    """Both are also held to the float64 references, at every step."""
    driver, chance = hal.select("cuda"), random.Random(0)
    layers = {name: CATALOGUE[name] for name in ("attention", *STATEFUL)}
    options = {"limits": replace(LIMITS, lanes=1), "kernels": KERNELS, "num_pages": 90}
    eager, captured = (Rig(driver, dtype, layers, **options) for _ in range(2))
    for name in STATEFUL:
        assert captured.runtime.kernels(name)["short"].name.startswith("torch-")
    replays = {name: Replay(captured, bucket) for name, bucket in BUCKETS.items()}
    pairs = [(eager.sequence(n), captured.sequence(n)) for n in (1, 5, 9, 20)]
    for turn in range(200):
        phase = chance.choice(list(BUCKETS))
        chosen = chance.sample(pairs, chance.randint(1, 3))
        counts = [chance.randint(1, BUCKETS[phase].max_new) for _ in chosen]
        rows = [
            [PAD, *(Row(pair[side], new, new - 1) for pair, new in zip(chosen, counts))]
            for side in range(2)
        ]
        work = captured.prepare(*rows[1], spare=BUCKETS[phase].tokens - sum(counts))
        found = captured.verify(work, replays[phase].run(work))
        for got, want in zip(found[1:], eager.run(*rows[0])[1:], strict=True):
            for name in layers:
                assert_close(got[name][0], want[name][0].cpu(), dtype, f"{name} at step {turn}")
        for pair, new in zip(chosen, counts):
            wrong = chance.randrange(new)
            for sequence in pair:
                sequence.withdraw(wrong)
