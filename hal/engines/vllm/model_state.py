"""vLLM's model state, planning one hal step for each forward pass."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

import hal
from hal.engines.vllm.backend import Planned
from hal.engines.vllm.drafter import Drafter, is_standalone
from hal.engines.vllm.layers import adopt_layers, served_layers
from hal.engines.vllm.overrides import extends_vllm
from hal.engines.vllm.ranks import shard_layers
from hal.engines.vllm.refusals import refusal
from hal.engines.vllm.runtimes import (
    PADDING,
    caches_of,
    can_capture,
    graph_bucket,
    limits_of,
    open_runtime,
    waits_to_check,
)
from hal.engines.vllm.state import StateLayer
from hal.engines.vllm.tables import Tables

logger = init_logger("vllm.hal")


@extends_vllm
class HalModelState(DefaultModelState):
    """Unlike vLLM's state for hybrids it counts no accepted drafts, and moves no state before a
    step: each row states its `past` and its source."""

    def __init__(self, config: Any, model: Any, encoder_cache: Any, device: torch.device) -> None:
        super().__init__(config, model, encoder_cache, device)
        self._driver = hal.select(device=device)
        adopt_layers(config)
        layers = served_layers(config)
        shard_layers(config, (x for x in layers.values() if not isinstance(x, StateLayer)))
        self.layers = {name: x for name, x in layers.items() if not x.is_draft_layer}
        self._draft_layers = {name: x for name, x in layers.items() if x.is_draft_layer}
        for layer in self.layers.values():
            if isinstance(layer, StateLayer):
                layer.lay_out(self._driver, limits_of(config), self.dtype)
        self._scheduled: Any = None  # the batch of the last real step
        self._batch = PADDING
        self._warming_up = False
        self._checks_tables = waits_to_check()  # otherwise vLLM's allocator is trusted
        self.drafters: dict[int, Drafter] = {}  # by cache group
        self._open_without_caches()

    def release_caches(self) -> None:
        self._close()
        self._open_without_caches()

    def _open_without_caches(self) -> None:
        """The runtimes hold their workspaces while vLLM measures what is left for the caches."""
        config = self.vllm_config
        self.runtime = open_runtime(self._driver, config, limits_of(config), self.layers)
        if self._draft_layers:
            self.drafters[0] = Drafter(self._driver, config, self._draft_layers)

    def _close(self) -> None:
        """Let go of the caches and the workspaces, before the next are allocated."""
        del self.runtime
        self.drafters.clear()
        for layer in self._draft_layers.values():
            layer.impl.drafter = None
        gc.collect()  # a step and its lane refer to each other

    @override
    def get_additional_cg_support(self) -> tuple[Any, str]:
        whole = self._can_capture()
        return AttentionCGSupport.UNIFORM_BATCH if whole else AttentionCGSupport.NEVER, "hal"

    def _can_capture(self) -> bool:
        drafting = (drafter.runtime for drafter in self.drafters.values())
        return all(map(can_capture, (self.runtime, *drafting)))

    @override
    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        config, groups = self.vllm_config, kv_cache_config.kv_cache_groups
        self._close()
        self.runtime = open_runtime(self._driver, config, limits_of(config), self.layers, groups)
        self.runtime.bind(caches_of(self.layers))
        self._tables = Tables(groups, self.layers, block_tables.input_block_tables, config)
        for index, group in enumerate(groups):
            if own := {n: x for n, x in self._draft_layers.items() if n in group.layer_names}:
                drafter = self.drafters[index] = Drafter(self._driver, config, own, groups)
                drafter.runtime.bind(caches_of(own))
        # vLLM chooses its graphs before it allocates, and `bind` may change a kernel.
        whole = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if whole and not self._can_capture():
            raise refusal("whole graphs on these caches: set cudagraph_mode to PIECEWISE")
        logger.info_once(
            "hal runs the sequence mixers.\n%s", self.runtime.explain(), scope="process"
        )

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    @override
    def preprocess_state(
        self,
        input_batch: Any,
        block_tables: tuple[Tensor, ...],
        kv_cache_config: Any,  # as at `initialize_kv_cache`
        num_computed_tokens: Tensor,
    ) -> None:
        """vLLM calls this for real batches only, so any other that is planned is a dummy."""
        if self._warming_up and self._checks_tables:  # its rows may share a block
            return
        self._scheduled = input_batch
        self._batch = self._tables.describe(input_batch, block_tables, num_computed_tokens)
        if ranges := self._image_ranges(input_batch):
            self._batch = replace(self._batch, bidirectional=ranges)
        if self._warming_up:  # no slot holds the histories that vLLM makes up
            fresh = np.zeros(input_batch.num_reqs, np.int64)
            self._batch = replace(self._batch, past=fresh, known_past=None, snapshots={})

    def _image_ranges(self, input_batch: Any) -> list[tuple[int, int, int]]:
        """Of the rows that are in their prompts. vLLM's ranges include their last token."""
        if not self.mm_prefix_ranges:
            return []
        return [
            (row, first, last + 1)
            for row in np.flatnonzero(input_batch.is_prefilling_np).tolist()
            for first, last in self.mm_prefix_ranges.get(input_batch.req_ids[row], ())
        ]

    @override
    def prepare_attn(
        self,
        input_batch: Any,
        cudagraph_mode: Any,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,  # hal derives its own
        attn_groups: list[list[Any]],
        kv_cache_config: Any,  # as at `initialize_kv_cache`
        for_capture: bool = False,
        ubatch_idx: int = 0,  # micro-batching is refused
    ) -> dict[str, Planned]:
        tokens, bucket = input_batch.num_tokens, None
        if for_capture or cudagraph_mode == CUDAGraphMode.FULL:
            tokens = input_batch.num_tokens_after_padding
            bucket = graph_bucket(input_batch.num_reqs_after_padding, tokens)
        batch = self._batch if input_batch is self._scheduled else PADDING

        planned: dict[str, Planned] = {}
        drafts_alone = self._names_only_drafters(attn_groups)
        # A profiling run names no state layer, so it may be the target's whatever it names.
        if not drafts_alone or (batch is PADDING and bucket is None):
            step = self.runtime.plan(batch, bucket=bucket, check=self._checks_tables)
            planned = dict.fromkeys(self.layers, Planned(step, tokens))
        for index, drafter in self.drafters.items():
            if drafts_alone or not is_standalone(self.vllm_config):
                step = drafter.plan_beside(batch, block_tables[index], bucket)
                planned |= dict.fromkeys(drafter.layers, Planned(step, tokens))
        return planned

    def _names_only_drafters(self, attn_groups: list[list[Any]]) -> bool:
        """As vLLM does to capture one of a drafter's passes."""
        names = [name for groups in attn_groups for each in groups for name in each.layer_names]
        return bool(names) and self.layers.keys().isdisjoint(names)

    def finish_step(self) -> None:
        self._tables.keep_block_ends()
