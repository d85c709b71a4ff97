"""vLLM's kernels that keep a ring, as hal's do. Its engine calls them under `use_replayssm`."""

import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hal.bench.draw import Draw
from hal.bench.mixers import Delta, Mamba2
from hal.bench.peers.delta import VLLM_OPS, raw_gates
from hal.bench.peers.slots import Contender, Slots
from hal.bench.peers.state import MAMBA_OPS, update_arguments
from hal.bench.timer import Trial
from hal.bench.workloads import Workload

WINDOW = 16  # vLLM's default `replayssm_buffer_len`


class Ring:
    """Consecutive steps on fresh tokens, of which each row keeps a random number.

    The rows begin spread over the ring's positions, behind cells of zeros, which change nothing.
    vLLM moves the positions once a step for all layers, so that is not timed.
    """

    def __init__(self, rows: Slots) -> None:
        w, draw = rows.workload, rows.mixer.draw
        self.rows, self.length, self.verifies = rows, w.new[0], w.phase == "verify"
        self.cells = WINDOW + self.length * self.verifies
        self.out = torch.empty_like(rows.mixer.tokens[0])
        self.starts = draw.starts(w.new)
        # Verify reads these two, by slot.
        self.held = draw.ints(slot % WINDOW for slot in range(len(rows.pool)))
        self.oldest = torch.zeros_like(self.held)
        # Decode reads these two, by row.
        self.position = torch.zeros_like(rows.slots)
        self.folds = torch.zeros_like(rows.slots, dtype=torch.int8)
        self._rng = random.Random(0)

    def part(self, heads: int, *width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.out.new_zeros((len(self.held), heads, self.cells, *width), dtype=dtype)

    def advancing(
        self, call: Callable[[], object], derive: Callable[[], object] | None = None
    ) -> Contender:
        """`derive` makes the kernel's own inputs from each step's tokens."""

        def before() -> None:
            self.rows.mixer.redraw()
            if derive:
                derive()
            self.out.fill_(torch.nan)
            self.position.copy_(self.held[self.rows.slots])
            self.folds.copy_(self.position == WINDOW - 1)

        # A slot alone is not the state. The outputs of later steps show whether folds are right.
        check = partial(self.rows.check, self.out, states=False)
        return Contender(Trial(call, before, self._accept), check, WINDOW)

    def _accept(self) -> None:
        counts = [self._rng.randint(1, self.length) for _ in self.rows.workload.new]
        self.rows.keep(self.out, counts)
        if not self.verifies:
            self.held.add_(1).remainder_(WINDOW)
            return
        folded = self.held * (self.held + self.length > WINDOW)
        self.oldest.add_(folded).remainder_(self.cells)
        self.held -= folded
        self.held[self.rows.slots] += self.rows.mixer.draw.ints(counts)


def vllm_mamba2(w: Workload, draw: Draw) -> Contender:
    m = Mamba2(w, draw)
    ring = Ring(Slots(w, m))
    heads, dim, state, groups = (w.shape[key] for key in ("heads", "dim", "state", "groups"))
    named = update_arguments(ring.rows, m) | {
        "out": ring.out,
        "x_cache": ring.part(heads, dim, dtype=ring.out.dtype),
        "B_cache": ring.part(groups, state, dtype=ring.out.dtype),
        "dt_cache": ring.part(heads),
    }
    if ring.verifies:
        name = "selective_state_update_replayssm_spec"
        named |= {"ring_start": ring.oldest, "prev_num_accepted_tokens": ring.held}
        named |= {"cu_seqlens": ring.starts, "max_seqlen": ring.length}
    else:
        name = "selective_state_update_replayssm_output_only"
        named |= {"write_pos": ring.position, "is_flush": ring.folds}
        named["bc_pre"] = m.A.new_zeros(len(w.new), groups, WINDOW)
    return ring.advancing(partial(getattr(import_module(f"{MAMBA_OPS}.{name}"), name), **named))


def vllm_delta(w: Workload, draw: Draw, tiles: bool = False) -> Contender:
    """With `tiles`, the tensor-core verify, which vLLM picks only for fewer or longer rows."""
    m = Delta(w, draw)
    ring = Ring(Slots(w, m, transposed=True))
    heads, key_heads, dim = (w.shape[key] for key in ("heads", "key_heads", "dim"))
    v, q, k = m.tokens[:3]
    mixed, raw = torch.cat([q, k, v], 1).flatten(1), raw_gates(m)
    inputs = mixed, raw["a"], raw["b"], raw["A_log"], raw["dt_bias"]
    cache = ring.rows.pool, ring.part(heads, dim), ring.part(key_heads, dim), ring.part(heads)

    def derive() -> None:
        mixed.copy_(torch.cat([q, k, v], 1).flatten(1))
        for name, gate in raw_gates(m).items():
            raw[name].copy_(gate)

    call: Callable[[], Any]
    if ring.verifies:
        verify = import_module(f"{MAMBA_OPS}.gdn_replayssm").gdn_replayssm_verify
        rows = ring.oldest, ring.held, ring.rows.slots, ring.starts
        sizes = {"max_query_len": ring.length, "logical_window": WINDOW, "scale": dim**-0.5}
        call = partial(verify, *inputs, *cache, *rows, ring.out, **sizes)
    else:
        ops = import_module(f"{VLLM_OPS}.fused_recurrent_replayssm")
        decode = ops.fused_recurrent_gated_delta_rule_replayssm
        steps, normalises = (ring.rows.slots, ring.position, ring.folds), True
        call = partial(decode, *inputs, dim**-0.5, *cache, ring.out[:, None], *steps, normalises)
    if tiles:
        config = import_module(f"{MAMBA_OPS}.replayssm_config")
        call = patch.object(config, "GDN_VERIFY_FP32_MAX_TOKENS", 0)(call)
    return ring.advancing(call, derive)
