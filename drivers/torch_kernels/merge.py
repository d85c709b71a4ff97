"""out = (e^a·out_a + e^b·out_b) / (e^a + e^b)"""

import torch
from torch import Tensor

from hal.plugins import Cache, Kernel, Merge, MergeCall


class TorchMerge(Kernel[Merge]):
    name = "torch-merge"
    specs = (Merge,)
    roles = ("merge",)

    def run(self, plan: None, call: MergeCall, cache: Cache, workspace: Tensor) -> None:
        lse = torch.logaddexp(call.lse_a, call.lse_b)

        def share(out: Tensor, own: Tensor) -> Tensor:
            return torch.where(own[..., None] == -torch.inf, 0, out * (own - lse).exp()[..., None])

        call.out.copy_(share(call.out_a, call.lse_a) + share(call.out_b, call.lse_b))
        call.lse.copy_(lse)
