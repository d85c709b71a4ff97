"""A model's layers, opened on one driver."""

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hal.batch import Batch
from hal.cache import budget, storage
from hal.cache.access import StandardAccess
from hal.cache.copies import copy_units
from hal.cache.envelope import Only
from hal.cache.groups import Group, Layer, arrange, find_layer
from hal.cache.transfer import Transfer
from hal.errors import HalError, require_int
from hal.limits import Bucket, Limits, check_limits
from hal.ops.base import Cache, Role, Spec, require_dtype
from hal.ops.merge import Merge
from hal.ops.paged import Scale
from hal.plugins.driver import Driver
from hal.plugins.kernel import Kernel
from hal.runtime import operators, standalone
from hal.runtime.choice import Choice, Chooser
from hal.runtime.context import Context
from hal.runtime.explain import explain
from hal.runtime.handles import new_handle
from hal.runtime.layer_sets import choose_for_layers, refuse_unusable
from hal.runtime.observer import current_observer, preparing
from hal.runtime.planning.planner import Planner, PlanOptions, Workspace
from hal.runtime.step import Step
from hal.utils.fields import ByGroup, Ints

T = TypeVar("T")
CONTEXT_CHUNK = 4096


class Runtime:
    """What `Driver.open` returns: the caches, the chosen kernels and the lanes."""

    def __init__(
        self,
        driver: Driver,
        specs: Mapping[str, Spec],
        limits: Limits,
        *,
        dtype: torch.dtype,
        page_size: ByGroup[int] | None,
        num_pages: ByGroup[int] | None,
        num_slots: ByGroup[int] | None,
        memory: int | str | None,
        align: int | str | None,
        shared: Mapping[str, str],
        cache_groups: Mapping[str, Sequence[str]],
        workspace: Workspace,
        context_chunk: int | None,
        kernels: Sequence[str] | None,
        fallbacks: bool | None,
        device_lengths: bool,
    ) -> None:
        """`Driver.open` describes the arguments."""
        check_limits(limits)
        require_dtype("dtype", dtype)
        if not isinstance(device_lengths, bool):
            raise HalError(f"device_lengths must be True or False, not {device_lengths!r:.80}")
        if context_chunk is None:
            context_chunk = max(CONTEXT_CHUNK, limits.tokens)
        self.driver, self.limits, self.dtype = driver, limits, dtype
        self._observer = current_observer()
        self._layers, self._groups = arrange(
            specs,
            driver=driver,
            limits=limits,
            dtype=dtype,
            shared=shared,
            regrouped=cache_groups,
            page_size=page_size,
        )
        with preparing(self._observer):
            chooser = Chooser(
                driver=driver,
                limits=limits,
                dtype=dtype,
                context_chunk=require_int("context_chunk", context_chunk),
                device_lengths=device_lengths,
                kernels=kernels,
                fallbacks=fallbacks,
                observer=self._observer,
            )
            self._merge = chooser.choose(Merge(), page_size=1, parts={}, standard={})
            layer_sets = choose_for_layers(chooser, self._layers)
        self._observer.opened()
        self._context = Context(
            driver=driver,
            limits=limits,
            dtype=dtype,
            layers=self._layers,
            groups=self._groups,
            layer_sets=layer_sets,
            device_lengths=device_lengths,
            handle=new_handle(self),
        )
        self._planner = Planner(self._context, workspace)
        self._transfer = Transfer(
            self._groups, limits.context, dtype, driver.device, self._context.scales
        )
        self._regions: storage.Regions | None = None  # until caches are bound
        self._bindings = 0
        self._allocate(num_pages, num_slots, memory, align)

    def __reduce__(self) -> NoReturn:
        raise HalError(
            "a runtime cannot be copied or pickled, because its kernels hold the addresses of its "
            "buffers. Open another, and move sequences with export_sequence"
        )

    @property
    def page_size(self) -> Any:
        """Tokens in a page. Like the two counts, an int if all groups agree, else a dict."""
        return _by_group({g.name: g.page_size for g in self._groups.values() if g.paged})

    @property
    def num_pages(self) -> Any:
        return _by_group({g.name: g.count for g in self._groups.values() if g.paged})

    @property
    def num_slots(self) -> Any:
        return _by_group({g.name: g.count for g in self._groups.values() if not g.paged})

    @property
    def cache_groups(self) -> dict[str, tuple[str, ...]]:
        """The layers of each cache group."""
        return {g.name: tuple(layer.name for layer in g.layers) for g in self._groups.values()}

    @property
    def groups(self) -> Mapping[str, Group]:
        """The cache groups with their layers' parts, for an allocator such as `hal.Pool`."""
        return self._groups

    @property
    def caches(self) -> dict[str, dict[str, Tensor]]:
        """By layer and part, a tensor whose first axis is the page or slot."""
        return {name: dict(layer.cache) for name, layer in self._layers.items()}

    @property
    def workspace(self) -> Tensor:
        """The uint8 scratch of all lanes. It carries nothing from one call to the next."""
        return self._planner.workspace

    def regions(self) -> list[tuple[int, int]]:
        """(address, bytes) of the memory that holds the caches, to register for transfers."""
        return list(self._bound())

    def kernels(self, layer: str) -> dict[Role, Kernel[Spec]]:
        """The kernels that serve a layer, by role."""
        find_layer(self._layers, layer)
        return dict(self._context.layer_sets[layer].choice.kernels)

    def explain(self) -> str:
        """What serves each spec, why each better kernel declined, and where a copy is made."""
        return explain(self._context, self._merge)

    def bind(self, caches: Mapping[str, Cache]) -> None:
        """Use the engine's tensors, by layer and part, as `Driver.layout` describes them.

        Only their last axis must be dense. Planned steps and captured graphs are retired, and
        quantised caches may take new scales.
        """
        counts = storage.check_bound(self._layers, caches, self.driver.device)
        self._attach(caches, counts, storage.storage_regions(caches))

    def plan(
        self,
        batch: Batch,
        *,
        lane: int = 0,
        bucket: Bucket | None = None,
        after: Step | None = None,
        groups: Sequence[str] | None = None,
        check: bool = True,
    ) -> Step:
        """Check the batch and build its metadata, once for all layers. It retires the lane's step.

        Args:
            bucket: Fixes the step's launches and addresses, for a captured graph.
            after: The step that holds the start of a cut row. Each layer waits for that step's.
            groups: The only cache groups to plan.
            check: False trusts the page and slot numbers, and all values that are on the device.
        """
        self._bound()
        if after is not None and not isinstance(after, Step):
            raise HalError(f"after must be a step, not {after!r:.80}")
        before = None if after is None else after._dispatcher
        self._observer.planning(batch, bucket)
        options = PlanOptions(lane=lane, bucket=bucket, check=check, after=before, groups=groups)
        return Step(self._planner.plan(batch, options))

    def can_capture(self, bucket: Bucket) -> bool:
        """Whether all steps of this bucket make identical launches."""
        return self._planner.uncapturable(bucket) is None

    def capture(
        self, function: Callable[[Step], T], bucket: Bucket, *, lane: int = 0, check: bool = True
    ) -> Callable[[Batch | Step], T]:
        """Record the calls that `function` makes on a step, warming up on padding rows.

        The result plans a batch, replays the calls on the same tensors, and returns the
        function's result, which the next replay overwrites. It also takes a step that was planned
        with this lane and bucket, as by a pool. `check` is as for `plan`.
        """
        if reason := self._planner.uncapturable(bucket):
            raise HalError(f"{bucket} cannot be captured: {reason}")
        if not callable(function):
            raise HalError(f"capture takes a function of a step, not {function!r:.80}")
        padding, bindings = Batch([0], [0]), self._bindings
        warm = self.plan(padding, lane=lane, bucket=bucket)
        function(warm)
        if self.driver.stream() is not None:
            step = self.plan(padding, lane=lane, bucket=bucket)
            collecting = gc.isenabled()
            gc.disable()  # freeing an old graph would end the recording with an error
            try:
                graph, result = self.driver.record_graph(lambda: function(step))
            finally:
                if collecting:
                    gc.enable()

        def replay(batch: Batch | Step) -> T:
            if bindings != self._bindings:
                raise HalError("this graph was captured before the last bind: capture it again")
            calls = warm._dispatcher
            if isinstance(batch, Step):
                planned = batch._dispatcher
                planned.require_replayable(calls)
            else:
                options = PlanOptions(
                    lane=lane, bucket=bucket, check=check, most_keys=calls.most_keys
                )
                planned = self._planner.plan(batch, options)
            if self.driver.stream() is None:  # no launches to record: make them again
                return function(Step(planned))
            planned.replay(graph, calls)
            return result  # type: ignore[no-any-return]

        return replay

    def merge(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Join two attention results [T, H, D] over disjoint keys. Returns (out, lse)."""
        if is_dynamo_compiling():
            return operators.trace_merge(self._context, (out_a, lse_a, out_b, lse_b), out)
        return standalone.merge(self._merge.kernels["merge"], out_a, lse_a, out_b, lse_b, out)

    def write(
        self,
        layer: str,
        k: Tensor,
        v: Tensor,
        locations: Ints,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> None:
        """Store token i's key and value at `locations[i]`: page * page_size + offset.

        Negative locations are skipped. For MLA, k is the latent and v the rotary key.
        """
        if is_dynamo_compiling():
            operators.trace_write(self._context, layer, (k, v), (k_scale, v_scale), locations)
            return
        self._bound()
        found = find_layer(self._layers, layer)
        standalone.write(self._context, found, (k, v), (k_scale, v_scale), locations)

    def copy_pages(self, pairs: ByGroup[Sequence[tuple[int, int]]]) -> None:
        """Copy (source, target) pages in every paged layer, reading all before writing any."""
        self._bound()
        copy_units(self._groups, pairs, self.driver.device, paged=True)

    def copy_slots(self, pairs: ByGroup[Sequence[tuple[int, int]]]) -> None:
        """The same for slots, in every state layer. A copy keeps its source's drafts."""
        self._bound()
        copy_units(self._groups, pairs, self.driver.device, paged=False)

    def export_sequence(
        self,
        length: int,
        *,
        pages: ByGroup[Ints] | None = None,
        slot: ByGroup[int] | None = None,
        identity: str | None = None,
        start: int = 0,
        only: Only = None,
    ) -> dict[str, Tensor]:
        """Copy out a sequence's first `length` tokens, in one form for every driver.

        Args:
            identity: Names what specs cannot, such as the weights and the rank. The import must
                state the same.
            start: Leave out what the pages hold for the tokens before this one.
            only: "pages" or "state" leaves out the other.
        """
        self._bound()
        return self._transfer.export(
            length, pages=pages, slot=slot, identity=identity, start=start, only=only
        )

    def import_sequence(
        self,
        data: Mapping[str, Tensor],
        *,
        pages: ByGroup[Ints] | None = None,
        slot: ByGroup[int] | None = None,
        identity: str | None = None,
        start: int = 0,
        only: Only = None,
    ) -> None:
        """Put an exported sequence, from any device, into these pages and this slot.

        `start` and `only` say what to take, as for an export. `data` must hold at least that.
        """
        self._bound()
        self._transfer.restore(
            data, pages=pages, slot=slot, identity=identity, start=start, only=only
        )

    def _allocate(
        self,
        num_pages: ByGroup[int] | None,
        num_slots: ByGroup[int] | None,
        memory: int | str | None,
        align: int | str | None,
    ) -> None:
        if self._groups and num_pages is None and num_slots is None and memory is None:
            if align is not None:
                raise HalError("align= is for caches that hal allocates, and no size was given")
            return
        multiple = budget.Alignment.asked(align, self.driver.aligns_every_part)
        counts = budget.count_units(
            self._groups, self.limits, num_pages, num_slots, memory, multiple
        )
        caches, regions = storage.allocate(self._groups, counts, multiple, self.driver)
        self._attach(caches, counts, regions)

    def _attach(
        self, caches: Mapping[str, Cache], counts: Mapping[str, int], regions: storage.Regions
    ) -> None:
        bound = {
            name: {part: t.detach() for part, t in caches.get((x.owner or x).name, {}).items()}
            for name, x in self._layers.items()
        }
        served: dict[Choice, list[Layer]] = {self._merge: []}
        for name, layer_set in self._context.layer_sets.items():
            served.setdefault(layer_set.choice, []).append(self._layers[name])
        for choice, layers in served.items():
            refuse_unusable(choice, layers, bound)
        self._regions = None  # until the kernels and the caches agree again
        self._planner.retire_steps()
        self._bindings += 1
        for choice, layers in served.items():
            with preparing(self._observer):
                choice.bind([bound[layer.name] for layer in layers])
            for layer in layers:
                layer.cache, layer.left = bound[layer.name], {}
                converter = None if layer.bare else choice.converter
                layer.access = converter or StandardAccess()
        self._context.scales.clear()
        self._context.deferred.clear()
        for name, group in self._groups.items():
            group.count = counts[name]
            group.bare = next((layer.name for layer in group.layers if layer.bare), None)
        if (stream := self.driver.stream()) is not None:
            stream.synchronize()  # a first step on another stream must find the caches cleared
        self._regions = regions

    def _bound(self) -> storage.Regions:
        if self._regions is None:
            raise HalError("no caches are bound: call bind, or give open memory= or num_pages=")
        return self._regions


def _by_group(values: dict[str, int]) -> int | dict[str, int]:
    distinct = set(values.values()) or {0}
    return distinct.pop() if len(distinct) == 1 else values
