"""vLLM's block tables, as the pages and slots of a hal batch.

Without prefix caching a request has one state block. With it, the state after n tokens lives in
column (n - 1) // block_size, and a full block is what a later request forks from. So a step reads
the column of `past`, writes the column of its end, and nothing is remembered between steps.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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
        if self.block_size is None:
            return table[:, 0]
        return np.asarray(table[np.arange(len(table)), (lengths - 1).clip(0) // self.block_size])


class Tables:
    def __init__(self, groups: list[Any], layers: dict[str, Any], config: Any) -> None:
        self._paged: list[int] = []
        self._states: dict[int, StateGroup] = {}
        self._copies: list[tuple[StateGroup, Ints]] = []
        caching, drafts = config.cache_config.mamba_cache_mode, config.num_speculative_tokens
        for index, group in enumerate(groups):
            members = [layers[name] for name in group.layer_names]
            if members and isinstance(members[0], StateLayer):
                size = group.kv_cache_spec.block_size if caching == "align" else None
                if size is not None and drafts >= size:
                    raise refusal(f"{drafts} drafts with prefix caching in blocks of {size} tokens")
                self._states[index] = StateGroup(members, size)
            elif members:
                self._paged.append(index)

    def batch(self, tables: Any, past: Ints, new: Ints, drafts: Ints) -> hal.Batch:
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
