"""out = (e^a·out_a + e^b·out_b) / (e^a + e^b), with the vendor's update operator."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hal.plugins import Cache, Kernel, Merge, MergeCall

WIDTH_UNIT, MOST_WIDTH = 8, 512  # of a head, in one call
WITH_LSE = 1  # update_type
# Stands for the LSE of an empty part: no document says what two infinite ones give.
NOTHING = -1e30


def merge(call: MergeCall) -> None:
    width = call.out.shape[-1]
    parts = (call.out_a, call.lse_a), (call.out_b, call.lse_b)
    lses = [lse.clamp(min=NOTHING).flatten().contiguous() for _, lse in parts]
    outs = [out.float().masked_fill(lse[..., None] == -torch.inf, 0) for out, lse in parts]
    if width % WIDTH_UNIT or not width:
        outs = [pad(out, (0, WIDTH_UNIT - width % WIDTH_UNIT)) for out in outs]
    for low in range(0, outs[0].shape[-1], MOST_WIDTH):
        some = slice(low, low + MOST_WIDTH)
        merged, lse = torch.ops.npu.npu_attention_update(
            lses, [out[..., some].flatten(0, 1).contiguous() for out in outs], WITH_LSE
        )
        call.out[..., some] = merged.unflatten(0, call.lse.shape)[..., : width - low]
    call.lse.copy_(lse.masked_fill(lse < NOTHING / 2, -torch.inf).view(call.lse.shape))


class AscendMerge(Kernel[Merge]):
    name = "ascend-merge"
    specs = (Merge,)
    roles = ("merge",)

    def run(self, plan: None, call: MergeCall, cache: Cache, workspace: Tensor) -> None:
        merge(call)
