"""The host's time in `plan` and in each call, for a decode step of a hybrid model.

    python benchmarks/host_time.py [--context TOKENS] [--device cpu]

A call is timed with its Triton launches left out, which gives what hal adds to them. With
`--device cpu` and TRITON_INTERPRET=1 it needs no GPU, and then lacks the upload and the stream.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import torch
from hal_drivers.triton_kernels.common.program import InterpretedProgram, Program

import hal

ROWS, PAGE = 256, 16
HEADS, DIM, STATE = 8, 64, 128  # the host's time does not depend on these
LAYERS = {
    "conv": hal.CausalConv(HEADS * DIM + 2 * STATE, 4),
    "ssm": hal.Mamba2(HEADS, DIM, STATE, 1),
    "attn": hal.Attention(4, 1, DIM),
}


def microseconds(function: Callable[[], object], before: Callable[[], object] = tuple) -> str:
    times = []
    for _ in range(2000):
        before()
        start = time.perf_counter_ns()
        function()
        times.append((time.perf_counter_ns() - start) / 1000)
    return f"median {statistics.median(times):6.1f} us, least {min(times):6.1f} us"


def decode_batch(context: int) -> hal.Batch:
    """Rows of every length up to the context, in shuffled pages, with -1 past their ends."""
    rng, width = np.random.default_rng(0), -(-context // PAGE)
    past = rng.integers(1, context, ROWS)
    pages = rng.permutation(ROWS * width).astype(np.int32).reshape(ROWS, width)
    pages[np.arange(width) > past[:, None] // PAGE] = -1
    return hal.Batch(past, np.ones(ROWS, np.int64), pages, rng.permutation(ROWS))


def calls(step: hal.Step, device: torch.device) -> dict[str, Callable[[], object]]:
    """On views into fused projections, as an engine makes them."""
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
    mixed, dt = zeros(ROWS, HEADS * DIM + 2 * STATE), zeros(ROWS, HEADS)
    x, B, C = mixed.split([HEADS * DIM, STATE, STATE], 1)
    x, B, C = x.unflatten(1, (HEADS, DIM)), B[:, None], C[:, None]
    A, D, bias = (zeros(HEADS) for _ in range(3))
    weight, shift = zeros(mixed.shape[1], 4), zeros(mixed.shape[1])
    found = {
        "causal_conv": partial(step.causal_conv, "conv", mixed, weight, shift),
        "mamba2": partial(step.mamba2, "ssm", x, dt, A, B, C, D=D, dt_bias=bias),
        "attention": partial(step.attention, "attn", *zeros(ROWS, 6, DIM).split([4, 1, 1], 1)),
    }
    return {**found, **{f"{name}, out=": partial(f, out=f()) for name, f in found.items()}}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=4096, help="the most tokens of a row")
    parser.add_argument("--driver", default="cuda")
    parser.add_argument("--device")
    args = parser.parse_args()
    driver = hal.select(args.driver, device=args.device)
    runtime = driver.open(
        LAYERS,
        hal.Limits(rows=ROWS, tokens=ROWS, context=args.context),
        dtype=torch.bfloat16,
        page_size=PAGE,
        num_pages=ROWS * -(-args.context // PAGE),
        kernels=["triton-*"],
    )
    batch = decode_batch(args.context)
    print(f"{driver}: {ROWS} rows of up to {args.context} tokens, in pages of {PAGE}")
    for name, bucket in ("plan", None), ("plan, bucket=", hal.Bucket(ROWS, ROWS, 1)):
        print(f"{name:20}", microseconds(partial(runtime.plan, batch, bucket=bucket)))
    program = InterpretedProgram if driver.emulated else Program
    with mock.patch.object(program, "__call__", lambda *_: None):
        step = runtime.plan(batch)
        step._dispatcher._host_checks = False  # as on an accelerator
        again = step._dispatcher._done.clear  # or a state layer would refuse its second run
        for name, call in calls(step, driver.device).items():
            print(f"{name:20}", microseconds(call, again))


if __name__ == "__main__":
    main()
