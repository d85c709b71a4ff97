"""vLLM's block tables, as the pages and slots of a hal batch.

Without prefix caching a request has one state block. With it, the state after n tokens lives in
column (n - 1) // block_size, and a full block is what a later request forks from. So a step reads
the column of `past`, writes the column of its end, and nothing is remembered between steps.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

import hal
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.state import StateLayer

Ints = NDArray[np.integer]


class StateGroup(NamedTuple):
    layers: list[StateLayer]
    block_size: int | None  # None without prefix caching

    def blocks(self, table: Ints, lengths: Ints) -> Ints:
        """The block of each row that holds its state after so many tokens."""
        columns = 0 if self.block_size is None else (lengths - 1).clip(0) // self.block_size
        return np.asarray(table[np.arange(len(table)), columns])


class Tables:
    def __init__(self, groups: list[Any], layers: dict[str, Any], config: Any) -> None:
        self._paged: list[int] = []
        self._states: dict[int, StateGroup] = {}
        self._copies: list[tuple[StateGroup, Ints]] = []
        caching, drafts = config.cache_config.mamba_cache_mode, config.num_speculative_tokens
        for index, group in enumerate(groups):
            own = [layers[name] for name in group.layer_names if not layers[name].is_draft_layer]
            if own and isinstance(own[0], StateLayer):
                size = group.kv_cache_spec.block_size if caching == "align" else None
                if size is not None and drafts >= size:
                    raise refusal(f"{drafts} drafts with prefix caching in blocks of {size} tokens")
                self._states[index] = StateGroup(own, size)
            elif own:
                self._paged.append(index)
        self.groups = [str(index) for index in (*self._paged, *self._states)]

    def on_host(self, tables: Any, past: Ints, new: Ints, drafts: Ints) -> hal.Batch:
        """From the host's copy of the tables, every entry of which hal checks."""
        rows, ends = len(new), past + new
        pages = {str(index): tables[index].get_numpy_array()[:rows] for index in self._paged}
        slots, sources, self._copies = {}, {}, []
        for index, group in self._states.items():
            table = tables[index].get_numpy_array()[:rows]
            own = slots[str(index)] = group.blocks(table, ends)
            sources[str(index)] = np.where(past > 0, group.blocks(table, past), own)
            kept = group.blocks(table, ends - drafts)
            if (straddles := kept != own).any():
                self._copies.append((group, np.stack([own, kept])[:, straddles]))
        return hal.Batch(
            past, new, pages or None, slots or None, drafts=drafts, sources=sources or None
        )

    def on_device(self, tables: Any, past: Tensor, most: int, new: Ints, drafts: Ints) -> hal.Batch:
        """For a `past` that the host knows only to be at most `most`. No state changes block."""
        found = {i: tables[i].get_device_tensor(len(new)) for i in (*self._paged, *self._states)}
        pages = {str(index): found[index] for index in self._paged}
        slots = {str(index): found[index][:, 0] for index in self._states}
        return hal.Batch(past, new, pages or None, slots or None, drafts=drafts, max_past=most)

    def finish(self, device: torch.device) -> None:
        """After a step whose drafts straddle two blocks, copy the slot into the earlier one.

        A slot can give any length among its drafts. So the next step finds its `past` in either
        column, and if the earlier block fills up, a later request can fork from its end.
        """
        for group, pairs in self._copies:
            source, target = async_tensor_h2d(pairs.astype(np.int64), device=device)
            for layer in group.layers:
                layer.kv_cache[0][target] = layer.kv_cache[0][source]
        self._copies = []


def drafter_batch(common: Any) -> hal.Batch:
    """One pass of a draft model, from the description that vLLM keeps on the device."""
    starts = common.query_start_loc
    past = common.seq_lens - (starts[1:] - starts[:-1])
    new = np.diff(common.query_start_loc_cpu.numpy())
    return hal.Batch(past, new, common.block_table_tensor, max_past=common.max_seq_len)
