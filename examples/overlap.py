"""Two micro-batches on two streams: one lane's kernels run while the other's data is copied.

    python examples/overlap.py [--tokens N]

After each layer the activations go to the host and back. That stands for what an engine sends
between layers, such as an all-reduce or tokens for experts. The batch is one long row, which the
split cuts, so the second lane is planned `after=` the first. A CPU has no streams, and runs the
lanes in turn. It exits with 1 if the result differs from that of the whole batch.
"""

import argparse
import contextlib
import sys
import time

import torch
from torch import Tensor

import hal

DEPTH, HEADS, DIM, PAGE = 4, 8, 128, 64
LAYERS: dict[str, hal.Spec] = {}
for depth in range(DEPTH):
    LAYERS[f"{depth}.attn"] = hal.Attention(HEADS, HEADS, DIM)
    LAYERS[f"{depth}.linear"] = hal.LinearAttention(HEADS, DIM, DIM, scale=DIM**-1.5)


class Model:
    def __init__(self, driver: hal.Driver, tokens: int) -> None:
        self.device, self.pages = driver.device, -(-tokens // PAGE)
        limits = hal.Limits(rows=1, tokens=tokens, context=tokens, lanes=2)
        self.runtime = driver.open(
            LAYERS, limits, dtype=torch.bfloat16, page_size=PAGE, num_pages=self.pages, num_slots=1
        )
        self.slopes = torch.full((HEADS,), 0.05, device=self.device)
        streamed = self.device.type != "cpu"
        self.streams = [torch.Stream(self.device) if streamed else None for _ in range(2)]
        self.host = torch.empty(tokens, HEADS, DIM, dtype=torch.bfloat16, pin_memory=streamed)

    def run(self, x: Tensor, lanes: int) -> float:
        """Update x in place, and return the seconds that it took."""
        parts = hal.Batch([0], [len(x)], [range(self.pages)], [0]).split(lanes)
        start, steps = self._now(), list[hal.Step]()
        for lane, (part, _) in enumerate(parts):
            with self.streams[lane] or contextlib.nullcontext():
                steps.append(self.runtime.plan(part, lane=lane, after=steps[-1] if lane else None))
        for depth in range(DEPTH):
            for step, stream, (_, span) in zip(steps, self.streams, parts):
                with stream or contextlib.nullcontext():
                    self._layer(step, depth, x[span], self.host[span])
        return self._now() - start

    def _layer(self, step: hal.Step, depth: int, x: Tensor, host: Tensor) -> None:
        x += step.attention(f"{depth}.attn", x.roll(1, -1), x, x)
        x += step.linear_attention(f"{depth}.linear", x, x, x, self.slopes).tanh()
        host.copy_(x, non_blocking=True)
        x.copy_(host, non_blocking=True)

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize(self.device)
        return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, help="default: 16384, or 256 on a CPU")
    driver = hal.select()
    tokens = parser.parse_args().tokens or (256 if driver.device.type == "cpu" else 16384)
    model = Model(driver, tokens)
    x = torch.randn(tokens, HEADS, DIM, generator=torch.Generator().manual_seed(0))
    results = []
    for lanes in (1, 2):
        for _ in range(2):  # the first warms up
            y = x.to(driver.device, torch.bfloat16)
            seconds = model.run(y, lanes)
        results.append(y.float())
        print(f"lanes: {lanes}, {seconds * 1e3:.1f} ms on the {driver}")
    difference = float((results[1] - results[0]).norm() / results[0].norm())
    print(f"relative difference: {difference:.1e}")
    sys.exit(not difference < 2e-2)


if __name__ == "__main__":
    main()
