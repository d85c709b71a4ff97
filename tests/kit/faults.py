"""Plain-torch kernels that each have one planted fault."""

import math
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from hal_drivers.torch_kernels.attention import TorchAbsorbed, TorchAttention, TorchRagged
from hal_drivers.torch_kernels.compressor import TorchCompressor
from hal_drivers.torch_kernels.conv import TorchConv
from hal_drivers.torch_kernels.delta import TorchDelta
from hal_drivers.torch_kernels.entries import TorchEntryWrite
from hal_drivers.torch_kernels.indexer import TorchIndexer
from hal_drivers.torch_kernels.merge import TorchMerge
from hal_drivers.torch_kernels.pages import TorchGather, TorchWrite
from hal_drivers.torch_kernels.scan import TorchScan
from hal_drivers.torch_kernels.sparse import TorchSparse

FAULTS = {}  # by name, the kernel


class Launch:
    """One call of a sound kernel, which a fault may alter and surround."""

    def __init__(self, kernel, rows, call, cache, workspace):
        self.kernel, self.rows, self.cache, self.workspace = kernel, copy(rows), cache, workspace
        self.call = copy(call)
        if rows is not None:
            vars(self.rows).pop("table", None)  # so that it shows what a fault alters

    def __call__(self):
        base = self.kernel.base
        plan = None if self.rows is None else base.plan(self.kernel, self.rows)
        base.run(self.kernel, plan, self.call, self.cache, self.workspace)

    def tokens(self):
        return [slice(start, start + new) for start, new in zip(self.rows.start, self.rows.new)]


def kernel(base, name, fault, **attributes):
    def run(self, plan, call, cache, workspace):
        fault(Launch(self, plan, call, cache, workspace))

    own = {"name": name, "base": base, "plan": lambda self, rows: rows, "run": run}
    return type(name, (base,), own | attributes)


def planted(base, **attributes):
    def plant(fault):
        name = fault.__name__.replace("_", "-")
        FAULTS[name] = kernel(base, name, fault, **attributes)

    return plant


def beyond(tensor, offset):
    """One element at this offset from the tensor's first, as a raw pointer would reach it."""
    return tensor.as_strided([1], [1], tensor.storage_offset() + offset)


@planted(TorchScan)
def stale_state(run):
    old = run.cache["state"][run.rows.sources].flatten(1).sum(1).nan_to_num()
    run()
    for tokens, past, left in zip(run.tokens(), run.rows.past, old):
        run.call.out[tokens] += left * (past == 0)


@planted(TorchConv)
def state_masked_by_multiplying(run):
    nothing = run.cache["state"][run.rows.sources][:, 0] * 0
    run()
    for tokens, past, left in zip(run.tokens(), run.rows.past, nothing):
        if not past:
            run.call.out[tokens] += left


@planted(TorchAttention)
def base_2_lse(run):
    run()
    for tokens in run.tokens() if run.call.lse is not None else ():
        run.call.lse[tokens] /= math.log(2)


@planted(TorchMerge)
def base_2_merge(run):
    call = run.call
    run.call = call._replace(lse_a=call.lse_a * math.log(2), lse_b=call.lse_b * math.log(2))
    run()
    call.lse.div_(math.log(2))


@planted(TorchRagged)
def transposed_lse(run):
    run()
    if (lse := run.call.lse) is not None and len(lse) == lse.shape[1]:
        lse.copy_(lse.T.clone())


@planted(TorchRagged)
def infinite_lse_without_keys(run):
    run()
    for tokens in run.tokens() if run.call.lse is not None else ():
        run.call.lse[tokens].nan_to_num_(neginf=math.inf)


@planted(TorchMerge)
def nan_from_two_empty_parts(run):
    run()
    run.call.out[run.call.lse.isneginf()] = math.nan


@planted(TorchConv, capturable=True)
def write_to_the_pad_slot(run):
    if len(run.rows.new):
        run()
    if run.rows.count > len(run.rows.new):
        run.cache["state"][-1] = 0


@planted(TorchWrite)
def negative_location_wraps(run):
    cells = run.kernel.setup.page_size * len(next(iter(run.cache.values())))
    run.call = run.call._replace(locations=run.call.locations % cells)
    run()


@planted(TorchScan)
def lost_rollback(run):
    run.rows.drafts = np.zeros_like(run.rows.drafts)
    run()


@planted(TorchDelta)
def lost_deepest_rollback(run):
    run.rows.drafts = run.rows.drafts.clip(max=2)
    run()


@planted(TorchAttention)
def read_of_the_page_tail(run):
    run()
    rows, size = run.rows, run.kernel.setup.page_size
    for row, tokens in enumerate(run.tokens()):
        page = rows.pages(row, (rows.past[row] + rows.new[row] - 1) // size)
        run.call.out[tokens] += 0 * run.cache["v"][int(page), -1].float().sum()


@planted(TorchScan)
def changed_source(run):
    run()
    run.cache["state"][run.rows.sources] = run.cache["state"][run.rows.slots]


@planted(TorchConv)
def ignored_source(run):
    run.rows.sources = run.rows.slots
    run()


@planted(TorchAttention)
def ignored_softmax_scale(run):
    spec = run.kernel.spec
    run.call.q = run.call.q * (spec.head_dim**-0.5 / spec.softmax_scale)
    run()


@planted(TorchAttention)
def ignored_cache_scale(run):
    run.call.v_scale = None
    run()


@planted(TorchGather)
def ignored_latent_scale(run):
    run.call = run.call._replace(scales=dict.fromkeys(run.call.scales))
    run()


@planted(TorchAttention)
def ignored_sinks(run):
    run.call.sinks = None
    run()


@planted(TorchAttention)
def ignored_soft_cap(run):
    run.kernel.soft_cap = None
    run()


@planted(TorchAttention)
def window_one_too_wide(run):
    spec = run.kernel.setup.spec
    run.kernel.spec = replace(spec, window=spec.window and spec.window + 1)
    run()


@planted(TorchScan)
def ignored_step_bias(run):
    run.call.dt_bias = None
    run()


@planted(TorchAbsorbed)
def rope_left_out_of_decode(run):
    run.call.q_rope = torch.zeros_like(run.call.q_rope)
    run()


@planted(TorchScan)
def continuation_loses_its_history(run):
    run.rows.past = np.where(run.rows.new > 4, 0, run.rows.past)
    run()


@planted(TorchConv)
def rows_assumed_adjacent(run):
    run.rows.start = run.rows.start.min() + np.cumsum(run.rows.new) - run.rows.new
    run()


@planted(TorchAttention)
def fp8_variants_confused(run):
    if run.cache["k"].dtype == torch.float8_e4m3fnuz:
        run.cache = {name: part.view(torch.float8_e4m3fn) for name, part in run.cache.items()}
    run()


@planted(TorchAttention)
def page_offset_in_32_bits(run):
    stride, pages = run.cache["k"].stride(0), run.rows.pages
    run.rows.pages = lambda *where: pages(*where) * stride % 2**32 // stride
    run()


@planted(TorchConv)
def strides_ignored(run):
    x = run.call.x
    run.call.x = x.as_strided(x.shape, (x.shape[1], 1))
    run()


@planted(TorchConv, workspace=4)
def scratch_assumed_zero(run):
    run()
    for tokens in run.tokens():
        run.call.out[tokens] += run.workspace.view(torch.float32)


@planted(TorchConv, workspace=256)
def write_past_the_workspace(run):
    run()
    beyond(run.workspace, 256).zero_()


@planted(TorchConv)
def write_past_the_output(run):
    run()
    beyond(run.call.out, run.call.out.numel()).zero_()


@planted(TorchScan)
def write_before_the_cache(run):
    run()
    beyond(run.cache["ring_keys"], -1).zero_()


@planted(TorchScan)
def changed_input(run):
    run()
    for tokens in run.tokens():
        run.call.q[tokens] *= 2


@planted(TorchConv)
def changed_parameter(run):
    run()
    run.call.weight[0, 0] *= 1 + 2**-20


@planted(TorchConv)
def neighbour_leaks_in(run):
    run()
    for tokens in run.tokens():
        run.call.out[tokens] += 1e-7 * run.call.x[0]


@planted(TorchScan)
def state_rounded_to_16_bits(run):
    run()
    state = run.cache["state"]
    state[run.rows.slots] = state[run.rows.slots].bfloat16().to(state.dtype)


@planted(TorchConv)
def wrong_in_float16_only(run):
    run()
    for tokens in run.tokens() if run.call.out.dtype == torch.float16 else ():
        run.call.out[tokens] *= 1.01


@planted(TorchIndexer)
def ties_go_to_the_later_entry(run):
    run()
    spec = run.kernel.spec
    for tokens, past, new in zip(run.tokens(), run.rows.past, run.rows.new):
        visible = spec.visible(past + new - 1)
        if run.call.out[tokens.stop - 1, -1] == spec.top_k - 1:
            run.call.out[tokens.stop - 1, -1] = int(visible) - 1


@planted(TorchIndexer)
def selection_not_padded(run):
    before = run.call.out.clone()
    run()
    run.call.out.copy_(before.where(run.call.out < 0, run.call.out))


@planted(TorchSparse)
def unseen_index_taken_as_padding(run):
    run.call.indices = run.call.indices.clone()
    for tokens, past, new in zip(run.tokens(), run.rows.past, run.rows.new):
        visible = run.kernel.spec.visible(torch.arange(past, past + new))[:, None]
        run.call.indices[tokens].masked_fill_(run.call.indices[tokens] >= visible, -1)
    run()


@planted(TorchSparse)
def only_minus_one_is_padding(run):
    run.call.indices = run.call.indices.masked_fill(run.call.indices < -1, 0)
    run()


@planted(TorchEntryWrite)
def entry_from_the_groups_first_token(run):
    ratio = run.kernel.spec.tokens_per_entry
    run.call = run.call._replace(locations=run.call.locations // ratio * ratio + ratio - 1)
    run.call.locations[1::2] = -1
    run.call = run.call._replace(dense=False)
    run()


@planted(TorchCompressor)
def ignored_position_bias(run):
    run.call.bias = None
    run()
