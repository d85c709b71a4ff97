"""out = out_a + σ(lse_b - lse_a)·(out_b - out_a)"""

import torch
from torch import Tensor

from hal.plugins import Cache, Kernel, Merge, MergeCall


class ExampleMerge(Kernel[Merge]):
    name = "example-merge"
    specs = (Merge,)
    roles = ("merge",)

    def run(self, plan: None, call: MergeCall, cache: Cache, workspace: Tensor) -> None:
        # A part without keys has an LSE of -inf, and its output may hold anything.
        a, b = (
            out.float().masked_fill(lse.isneginf()[..., None], 0)
            for out, lse in ((call.out_a, call.lse_a), (call.out_b, call.lse_b))
        )
        share = (call.lse_b - call.lse_a).sigmoid().masked_fill(call.lse_b.isneginf(), 0)
        call.out.copy_(torch.lerp(a, b, share[..., None]))
        call.lse.copy_(torch.logaddexp(call.lse_a, call.lse_b))
