"""A driver that reverses the axes of every part, and has no kernels but those that convert them."""

from dataclasses import replace

import numpy as np
import torch
from hal_drivers.torch_kernels import KERNELS
from hal_drivers.torch_kernels.entries import TorchEntryWrite, read_entries
from hal_drivers.torch_kernels.pages import TorchGather, TorchWrite

import hal
from hal.plugins import SPAN, Kernel, StateSpec, spans


def standard(cache):
    """Views in the standard order of axes."""
    return {name: x.permute(0, *range(x.dim() - 1, 0, -1)) for name, x in cache.items()}


class Write(TorchWrite):
    name, own_layout = "transposed-write", True

    def run(self, plan, call, cache, workspace):
        super().run(plan, call, standard(cache), workspace)


class Gather(TorchGather):
    name, own_layout = "transposed-gather", True
    specs = (hal.Attention, hal.LatentAttention)

    def run(self, plan, call, cache, workspace):
        super().run(plan, call, standard(cache), workspace)


class EntryWrite(TorchEntryWrite):
    name, own_layout = "transposed-entry-write", True

    def run(self, plan, call, cache, workspace):
        super().run(plan, call, standard(cache), workspace)


class EntryGather(Kernel):
    name, own_layout = "transposed-entry-gather", True
    specs, roles = TorchEntryWrite.specs, ("gather",)

    def plan(self, rows):
        size = self.setup.page_size // self.spec.tokens_per_entry
        entries = spans(rows.past, rows.new)
        pages = rows.pages(np.arange(len(rows.new)).repeat(rows.new), entries // size)
        return spans(rows.start, rows.new), (pages, entries % size)

    def run(self, plan, call, cache, workspace):
        for name, vectors in read_entries(self, standard(cache), plan[1]).items():
            call.targets[name][plan[0]] = vectors.to(call.targets[name].dtype)


class Slots(Kernel):
    name, own_layout = "transposed-slots", True
    specs = (hal.CausalConv, hal.Mamba2, hal.LinearAttention, hal.GatedDelta)
    roles = ("write", "gather")

    def run(self, plan, call, cache, workspace):
        views = standard({name.removesuffix("_t"): part for name, part in cache.items()})
        for name, part in call.parts.items():
            if self.setup.role == "write":
                views[name][call.slots] = part.masked_fill(
                    part != part, torch.nan if part.is_floating_point() else 0
                )
            else:
                part.copy_(views[name][call.slots])


class Transposed(hal.Driver):
    name, interface, priority, device_type = "transposed", 1, -1, "cpu"

    def layout(self, spec, limits, dtype, page_size=None):
        """Pages keep the standard names, so that only their shapes differ, if those do."""
        parts = super().layout(spec, limits, dtype, page_size)
        span = {SPAN: parts.pop(SPAN)} if SPAN in parts else {}
        suffix = "_t" if isinstance(spec, StateSpec) else ""
        return {n + suffix: replace(p, shape=p.shape[::-1]) for n, p in parts.items()} | span

    def kernels(self):
        return [Write, Gather, EntryWrite, EntryGather, Slots]

    def fallbacks(self):
        return KERNELS


TRANSPOSED = Transposed(torch.device("cpu"))
