"""The host's time in the pool, by this process's CPU clock.

python -m benchmarks.pool.times [--context TOKENS] [--driver NAME] [--device cpu]

With `--driver cuda --device cpu` and TRITON_INTERPRET=1 it needs no GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch

import hal
from hal.plugins import Array
from hal.pool.manager import Manager
from hal.pool.tokens import Row

from .books import MODELS, PAGE, open_books, prefill

ROWS, STEPS = 256, 400
LAYERS: dict[str, hal.Spec] = {  # the host's time does not depend on the sizes
    "conv": hal.CausalConv(64, 4),
    "ssm": hal.Mamba2(2, 16, 32, 1),
    "attn": hal.Attention(1, 1, 16),
}
WINDOW = {"window": hal.Attention(1, 1, 16, window=512)}


def microseconds(function: Callable[[], object]) -> float:
    start = time.process_time_ns()
    function()
    return (time.process_time_ns() - start) / 1000


def added_to_plan(
    driver: hal.Driver, layers: dict[str, hal.Spec], context: int, drafts: int
) -> tuple[list[float], list[float]]:
    """The time of each step in `pool.plan` less that in `runtime.plan`, and the latter.

    The rows have every length up to the context, and the pool is full of prefixes to evict.
    """
    length = context + STEPS * (1 + drafts)
    limits = hal.Limits(rows=ROWS, tokens=max(context, ROWS * 4), context=length, drafts=drafts)
    runtime = driver.open(layers, limits, dtype=torch.bfloat16, page_size=PAGE)
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, context, ROWS)
    pool = hal.Pool(runtime, hal.Pool.memory_for(runtime, lengths + length - context) * 11 // 10)

    def started(tokens: int) -> hal.Sequence:
        prompt = rng.integers(0, 50000, tokens)
        sequence = pool.admit(prompt)
        pool.plan([(sequence, prompt[sequence.length :])]).mark_run()
        return sequence

    while not pool.stats.evictions:
        pool.release(started(int(rng.integers(1, context))))
    sequences = [started(tokens) for tokens in lengths]

    plan, inside, whole = runtime.plan, [], []

    def timed_plan(*arguments: hal.Batch, **options: None) -> hal.Step:
        start = time.process_time_ns()
        step = plan(*arguments, **options)  # type: ignore[arg-type]
        inside.append((time.process_time_ns() - start) / 1000)
        return step

    with mock.patch.object(runtime, "plan", timed_plan):
        for _ in range(STEPS):
            tokens = rng.integers(0, 50000, (ROWS, 1 + drafts)).tolist()
            rows: list[Row] = [(*row, drafts) if drafts else row for row in zip(sequences, tokens)]
            start = time.process_time_ns()
            step = pool.plan(rows)
            whole.append((time.process_time_ns() - start) / 1000)
            step.mark_run()
            del step  # or the next would be charged for freeing it
    return [total - own for total, own in zip(whole, inside)], inside


def full_pool(prefixes: int) -> tuple[Manager, Callable[[], None]]:
    """With about so many cached, and what serves a request: its admission, one step and release.

    A third of the prompts go on from a recent one, and all start with the same 512 tokens.
    """
    rng, layers = np.random.default_rng(0), MODELS["Nemotron-H 8B"].layers
    books = open_books(layers, memory=prefixes * (115 << 20))
    recent: list[Array] = []

    def request() -> None:
        start = recent.pop() if len(recent) > 20 and rng.random() < 1 / 3 else np.arange(512)
        prompt = np.append(start, rng.integers(0, 50000, rng.integers(100, 1000)))
        sequence = books.admit(prompt)
        prefill(books, sequence, prompt)
        books.release(sequence)
        recent[:] = [prompt, *recent[:20]]

    while books.stats().evictions < prefixes:
        request()
    return books, request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=4096, help="the most tokens of a row")
    parser.add_argument("--driver")
    parser.add_argument("--device")
    args = parser.parse_args()
    driver = hal.select(args.driver, device=args.device)
    print(f"{driver}: {ROWS} rows of up to {args.context} tokens, in pages of {PAGE}")
    for name, layers, drafts in (
        ("decode", LAYERS, 0),
        ("decode, with a window", LAYERS | WINDOW, 0),
        ("verify, 3 drafts", LAYERS, 3),
    ):
        added, own = added_to_plan(driver, layers, args.context, drafts)
        print(
            f"{name:22} adds a median of {statistics.median(added):.0f} us (mean "
            f"{statistics.mean(added):.0f}, least {min(added):.0f}) to runtime.plan's "
            f"{statistics.median(own):.0f} (least {min(own):.0f})"
        )
    pools = full_pool(1000), full_pool(10000)
    times = np.array([[microseconds(request) for _, request in pools] for _ in range(1000)]).mean(0)
    for (books, _), mean in zip(pools, times):
        print(f"{books.stats().prefixes:6} cached prefixes: {mean:.0f} us for a request")
    print(f"ten times the prefixes take {times[1] / times[0]:.2f} times as long")


if __name__ == "__main__":
    main()
