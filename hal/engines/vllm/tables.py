"""vLLM's block tables, as the pages and slots of a hal batch. They never leave the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

import hal
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.state import StateLayer
from hal.engines.vllm.state_blocks import StateBlocks


class Tables:
    def __init__(
        self,
        groups: Sequence[Any],
        layers: Mapping[str, Any],
        tables: Sequence[Tensor],
        config: Any,
    ) -> None:
        """`tables` are the buffers, one for each group, that vLLM gathers a batch's rows into."""
        self._speculates = config.num_speculative_tokens > 0
        self._paged: list[int] = []
        self._states: dict[int, list[StateLayer]] = {}
        for index, group in enumerate(groups):
            own = [layers[name] for name in group.layer_names if name in layers]
            if own and isinstance(own[0], StateLayer):
                self._states[index] = own
            elif own:
                self._paged.append(index)
        self._blocks = None  # without prefix caching, a request keeps one block for its state
        if self._states and config.cache_config.enable_prefix_caching:
            (size,) = {groups[index].block_size for index in self._states}
            unit = min(size, config.cache_config.prefix_match_unit or size)
            if (drafts := config.num_speculative_tokens) >= unit:
                raise refusal(f"{drafts} drafts with prefix caching in units of {unit} tokens")
            own_tables = [tables[index] for index in self._states]
            self._blocks = StateBlocks(own_tables, list(self._states.values()), size)
        self._drafting_rows = 0  # of the last step, if any of them had drafts

    def describe(self, scheduled: Any, tables: Sequence[Tensor], computed: Tensor) -> hal.Batch:
        """From vLLM's InputBatch, its tables, and each request's count of computed tokens."""
        rows, drafts = scheduled.num_reqs, scheduled.num_draft_tokens_per_req
        # The host counts drafts as accepted until it hears otherwise, and a prompt has none.
        past = most = scheduled.num_computed_tokens_np
        known = None
        if self._speculates and not scheduled.is_prefilling_np.all():
            past = computed.index_select(0, scheduled.idx_mapping)
            known = np.where(scheduled.is_prefilling_np, most, -1)

        names = [str(index) for index in self._states]
        slots: Sequence[Tensor]
        sources: Sequence[Tensor] = ()
        if self._blocks is None:
            slots = [tables[index][:rows, 0] for index in self._states]
        else:
            slots, sources = self._blocks.find(scheduled)
            self._drafting_rows = rows if scheduled.num_draft_tokens else 0
        snapshots = {
            str(index): [(row, most[row] + at, block) for row, (at, block) in saved.items()]
            for index, saved in (scheduled.mamba_prefill_checkpoints or {}).items()
            if index in self._states
        }
        return hal.Batch(
            past,
            scheduled.num_scheduled_tokens,
            {str(index): tables[index][:rows] for index in self._paged},
            dict(zip(names, slots)),
            drafts=drafts,
            sources=dict(zip(names, sources)),
            snapshots=snapshots,
            max_past=int(most.max()),
            known_past=known,
        )

    def keep_block_ends(self) -> None:
        """Call it after each step."""
        if self._blocks is not None and self._drafting_rows:
            self._blocks.copy_back(self._drafting_rows)
            self._drafting_rows = 0
