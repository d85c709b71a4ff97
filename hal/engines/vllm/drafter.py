"""A draft model's attention, which has a runtime for each of its cache groups.

vLLM describes the drafter's own passes to one group at a time, and each must keep its step until
the pass has run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

import hal
from hal.engines.vllm.backend import Planned
from hal.engines.vllm.runtimes import (
    PADDING,
    can_capture,
    graph_bucket,
    limits_of,
    open_runtime,
    waits_to_check,
)


def is_standalone(config: Any) -> bool:
    """Whether the drafter is a model of its own. Others begin with a pass on the target's batch."""
    return bool(config.speculative_config.method == "draft_model")


class Drafter:
    def __init__(
        self, driver: hal.Driver, config: Any, layers: Mapping[str, Any], groups: Sequence[Any] = ()
    ) -> None:
        limits = limits_of(config)
        if is_standalone(config):  # its first pass adds the corrected token to each row
            limits = replace(limits, tokens=limits.tokens + limits.rows, drafts=limits.drafts + 1)
        self.layers = layers
        self.runtime = open_runtime(driver, config, limits, layers, groups)
        for layer in layers.values():
            layer.impl.drafter = self

    def plan_beside(self, target: hal.Batch, table: Tensor, bucket: hal.Bucket | None) -> hal.Step:
        """The rows of the target's batch, in the drafter's own pages."""
        batch = hal.Batch(
            target.past,
            target.new,
            table[: len(target.new)],
            max_past=target.max_past,
            known_past=target.known_past,
        )
        own = target if target is PADDING else batch
        return self.runtime.plan(own, bucket=bucket, check=waits_to_check())

    def plan_pass(self, common: Any) -> Planned:
        """From vLLM's CommonAttentionMetadata. Only in a prompt are its host's lengths exact."""
        rows, tokens = common.num_reqs, common.num_actual_tokens
        new = np.diff(common.query_start_loc_cpu.numpy())
        long = new > 1 + self.runtime.limits.drafts
        batch = hal.Batch(
            past=common.seq_lens - common.query_start_loc.diff(),
            new=new,
            pages=common.block_table_tensor,
            max_past=common.max_seq_len,
            known_past=np.where(long, common.seq_lens_cpu_upper_bound.numpy() - new, -1),
        )
        # vLLM does not say whether a graph will replay this pass, so plan for one if it may.
        uniform = tokens == rows * common.max_query_len and not long.any()
        bucket = graph_bucket(rows, tokens) if uniform and can_capture(self.runtime) else None
        # Dummy rows all write the null block, which the checks would refuse.
        return Planned(self.runtime.plan(batch, bucket=bucket, check=False), tokens)
