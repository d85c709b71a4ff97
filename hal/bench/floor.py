"""The hardware floor: a workload's operations and bytes, at rates measured in the same run.

Bytes count every input read once and every output written once, and for a state layer one read
and one write of the state, so a ring can go below the floor. Attention excludes the cache write.
"""

from dataclasses import dataclass

import torch

from hal.bench.draw import Draw
from hal.bench.timer import Trial, microseconds
from hal.bench.workloads import Workload

LATENT, ROPE = 512, 64  # the widths of MLA's cache
RECORD = 656  # bytes of an entry of that cache in fp8, with its scales


@dataclass(frozen=True)
class Ceilings:
    flops: float  # per microsecond
    bytes: float  # per microsecond

    def floor(self, w: Workload) -> float:
        flops, moved = cost(w)
        return max(flops / self.flops, moved / self.bytes)


def ceilings(device: torch.device) -> Ceilings:
    draw = Draw(device)
    side, elements = (256, 1 << 24) if device.type == "cpu" else (8192, 1 << 29)
    # Most CPUs have no bfloat16 arithmetic, so their kernels multiply in float32.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    a, b = (draw.normal(side, side, dtype=dtype) for _ in range(2))
    source = draw.normal(elements)
    target = torch.empty_like(source)
    product = microseconds(Trial(lambda: a @ b), device)
    copy = microseconds(Trial(lambda: torch.neg(source, out=target)), device)
    return Ceilings(2 * side**3 / product, 4 * elements / copy)


def cost(w: Workload) -> tuple[float, int]:
    """Floating-point operations and bytes."""
    s, t, rows = w.shape, sum(w.new), len(w.new)
    if w.layer == "conv":
        return 2 * s["width"] * t * s["channels"], 4 * s["channels"] * (t + rows * (s["width"] - 1))
    h = s["heads"]
    if w.layer == "mamba2":
        state = h * s["dim"] * s["state"]
        token = 2 * h * s["dim"] + h + 2 * s["groups"] * s["state"]
        return 4 * t * state, 2 * t * token + 8 * rows * state
    if w.layer == "lightning":
        state = h * s["dim"] ** 2
        return 4 * t * state, 8 * t * h * s["dim"] + 8 * rows * state
    if w.layer in ("delta", "kda"):
        state = h * s["dim"] ** 2
        # A head's gate is float32. A channel's counts as bfloat16, which is how the peers read it.
        gates = 4 if w.layer == "delta" else 2 * s["dim"]
        token = 4 * (h + s["key_heads"]) * s["dim"] + h * (gates + 2)
        return 6 * t * state, t * token + 8 * rows * state

    if w.layer in ("select", "sparse"):
        return _sparse_cost(w)

    keys = sum(w.keys)
    pairs: float = sum(new * past for new, past in zip(w.new, w.past, strict=True))
    if w.family != "mla-context":
        pairs += sum(new * (new + 1) / 2 for new in w.new)
    if w.layer == "gqa":
        return 4 * pairs * h * s["dim"], 4 * s["dim"] * (t * h + keys * s["kv_heads"])
    if w.family == "mla-decode":
        width = 2 * LATENT + ROPE
        return 2 * pairs * h * width, 2 * t * h * width + 2 * keys * (LATENT + ROPE)
    width = s["qk"] + s["v"]
    return 2 * pairs * h * width, 2 * h * width * (t + keys)


def _sparse_cost(w: Workload) -> tuple[float, int]:
    """An 8-bit operation counts as half of one. A token that sees at most `top_k` entries needs
    no scores, and an entry that several tokens choose is read once."""
    t, h, top_k = sum(w.new), w.shape["heads"], w.shape["top_k"]
    visible = [range(past + 1, past + new + 1) for new, past in zip(w.new, w.past, strict=True)]
    if w.layer == "select":
        dim, scored = w.shape["dim"], [count for row in visible for count in row if count > top_k]
        keys = sum(count for count in w.keys if count > top_k)
        inputs = len(scored) * h * (2 * dim + 4) + keys * (dim + 4)
        return sum(scored) * h * dim, inputs + 4 * t * top_k
    chosen = [sum(min(count, top_k) for count in row) for row in visible]
    entries, width = sum(map(min, chosen, w.keys)), 2 * LATENT + ROPE
    return 2 * sum(chosen) * h * width, t * (2 * h * width + 4 * top_k) + entries * RECORD
