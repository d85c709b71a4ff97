"""vLLM's scheduler, with a shortcut for decode steps that cannot change any block.

In every step vLLM asks each cache group, for each request, what to free, allocate and cache. A
hybrid has many groups, and with 100 requests this takes longer than the step does on the GPU. Yet
the answers change only when a request reaches a boundary: that of a block, or of the unit in which
prefixes are matched. So once a whole step of a request has fallen between two boundaries, the next
steps between the same two skip the groups.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

from typing_extensions import override
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import RequestStatus

from hal.engines.vllm.overrides import extends_vllm

# These act only at boundaries. A sliding window, for one, frees its blocks between them.
ALIGNED_MANAGERS = FullAttentionManager, MambaManager


def make_scheduler(vllm_config: Any, **options: Any) -> Any:
    """vLLM calls this as its `scheduler_cls`."""
    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    scheduler = kind(vllm_config=vllm_config, **options)
    manager = scheduler.kv_cache_manager
    if all(type(group) in ALIGNED_MANAGERS for group in manager.coordinator.single_type_managers):
        manager.__class__ = ShortcutManager  # the scheduler lets nobody choose its class
        manager.start_shortcuts()
    return scheduler


@extends_vllm
class ShortcutManager(KVCacheManager):
    def start_shortcuts(self) -> None:
        sizes = (group.block_size for group in self.coordinator.single_type_managers)
        self._unit = math.gcd(self.block_pool.hash_block_size, *sizes)
        # By request, the positions between two boundaries that its last step stayed within.
        self._settled: WeakKeyDictionary[Any, range] = WeakKeyDictionary()

    @override
    def allocate_slots(
        self, request: Any, num_new_tokens: int, num_lookahead_tokens: int = 0, **admission: Any
    ) -> Any:
        """vLLM gives `admission` only for a request that is not running yet."""
        first = request.num_computed_tokens - request.num_in_flight_tokens
        last = request.num_computed_tokens + num_new_tokens + num_lookahead_tokens
        running = request.status == RequestStatus.RUNNING and not admission
        settled = self._settled.get(request, ())
        if running and first in settled and last in settled:
            return self.empty_kv_cache_blocks

        self._settled.pop(request, None)
        blocks = super().allocate_slots(
            request, num_new_tokens, num_lookahead_tokens=num_lookahead_tokens, **admission
        )
        if running and blocks is self.empty_kv_cache_blocks and first >= request.num_prompt_tokens:
            between = self._between_boundaries(first)
            if first in between and last in between:
                self._settled[request] = between
        return blocks

    @override
    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        if num_computed_tokens not in self._settled.get(request, ()):
            self._settled.pop(request, None)
            super().cache_blocks(request, num_computed_tokens)

    def _between_boundaries(self, position: int) -> range:
        """With some drafters a unit is hashed only when a few tokens after it are known."""
        start = position - position % self._unit
        return range(start + 1 + self.block_pool.num_hash_lookahead_tokens, start + self._unit)
