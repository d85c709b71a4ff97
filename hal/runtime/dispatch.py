"""One call on a step: check it, stage its tensors, order it, and run its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hal.batch import Live
from hal.cache import history
from hal.cache.groups import Layer, find_layer
from hal.errors import INT32_MAX, HalError
from hal.limits import Bucket
from hal.ops.base import Cache, Call, Spec
from hal.ops.delta import DeltaCall
from hal.ops.paged import PagedSpec, Write
from hal.ops.span import SPAN
from hal.ops.sparse import SparseAttention, SparseCall
from hal.plugins.kernel import Kernel
from hal.runtime.context import Context
from hal.runtime.handles import NO_HANDLE
from hal.runtime.index_check import check_indices
from hal.runtime.layer_sets import LayerSet
from hal.runtime.planning.admission import Slots
from hal.runtime.planning.lane import Lane
from hal.runtime.planning.schedule import Schedule
from hal.runtime.span_check import SpanCheck
from hal.runtime.staging import Form

RETIRED = "this step was retired when its lane was planned again or rebound"
ONLY_A_PART = "it has a shard, so gives one rank's part: pass return_lse=True, and merge the parts"


class Launch(NamedTuple):
    kernel: Kernel[Spec]
    plan: Any
    tokens: slice | Tensor | None  # where its rows lie, if it needs them adjacent
    span_check: SpanCheck | None  # for a state layer's kernel that does not check spans


class Prepared(NamedTuple):
    """A step's plan for one set of layers."""

    launches: list[Launch]
    locations: Tensor | None  # of the new tokens in a paged cache
    slots: Slots | None  # of a state layer


class Dispatcher:
    def __init__(
        self,
        context: Context,
        lane: Lane,
        live: Live,
        *,
        keys: int,
        cut: bool,
        bucket: Bucket | None,
        after: Dispatcher | None,
        on_device: bool,  # whether some of the batch's fields are only there
    ) -> None:
        self.context = context
        self._host_checks = not on_device and (context.checking or lane.workspace.is_cpu)
        self.handle = lane.handle  # until it is retired
        self._lane, self._live = lane, live
        self._keys, self._cut, self._bucket = keys, cut, bucket
        # With a bucket, which rows are padding changes from one replay to the next.
        self._written = 0 if bucket else live.tokens
        self.most_keys = INT32_MAX  # that the shortest ragged k or v so far can hold
        self._before = after._done if after else None
        self._done: dict[str, torch.Event | None] = {}  # the layers that have run
        self._followed = context.limits.lanes > 1  # whether a step may be planned after this one
        self._closed = False
        self._plans: dict[LayerSet, Prepared] = {}

    def retire(self) -> None:
        self.handle = NO_HANDLE

    def prepare(self, layer_set: LayerSet, schedule: Schedule, slots: Slots | None) -> None:
        launches: list[Launch] = []
        for role, rows in schedule.launches:
            kernel, tokens = layer_set.choice.kernels[role], None
            spans = None if slots is None or kernel.checks_spans else SpanCheck(rows)
            if kernel.adjacent:
                rows, tokens = rows.packed(alone=len(schedule.launches) == 1)
            if rows.count:
                launches.append(Launch(kernel, kernel.plan(rows), tokens, spans))
        self._plans[layer_set] = Prepared(launches, schedule.locations, slots)

    def attend(
        self, name: str, kind: type, call: Call, out: Tensor | None, lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        out = self.run(name, kind, call, out, lse)
        return out if call.lse is None else (out, call.lse)

    def run(
        self, name: str, kind: type, call: Call, out: Tensor | None, lse: bool = False
    ) -> Tensor:
        """Returns the output. With `lse`, the call then holds its LSE."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(name, kind, call, out, lse)
        in_use = self._lane.in_use  # `with self._lane` would add a twentieth to a call
        if not in_use.acquire(False):
            raise self._lane.busy()
        try:
            return self._run(name, kind, call, out, lse)
        finally:
            in_use.release()

    def _run(self, name: str, kind: type, call: Call, out: Tensor | None, lse: bool) -> Tensor:
        context = self.context
        layer = find_layer(context.layers, name)
        layer_set = context.layer_sets[name]
        try:
            form = self._check(layer, layer_set, kind, call, out)
            if layer_set.sharded and not lse:
                raise HalError(ONLY_A_PART)
        except HalError as error:
            raise HalError(f"layer {name!r}: {error}") from None
        verified = self._host_checks and self._verify(layer, layer_set)
        stream = context.driver.stream()
        if stream is not None:
            self._lane.enter(stream)
            if self._before is not None and (event := self._before[name]) is not None:
                stream.wait_event(event)
        layer_set.staging.stage(call, out, form, self._written, lse)
        if not layer_set.raw_gates and isinstance(call, DeltaCall):
            call.activate_gates()
        if layer_set.has_state:
            self._advance(layer, layer_set, call, verified)
        else:
            self._attend(layer, layer_set, call, stream)
        if out is not None and out is not call.out:
            tokens = min(len(out), self._bucket.tokens if self._bucket else self._live.tokens)
            out[:tokens] = call.out[:tokens]
        self._done[name] = stream.record_event() if stream is not None and self._followed else None
        if verified:
            self._remember(layer, layer_set)
        return call.out if out is None else out

    def _check(
        self, layer: Layer, layer_set: LayerSet, kind: type, call: Call, out: Tensor | None
    ) -> Form:
        spec, driver = layer.spec, self.context.driver
        if self.handle is NO_HANDLE:
            raise HalError(RETIRED)
        if not (isinstance(spec, kind) and isinstance(call, spec.call_type)):
            raise HalError(_wrong_kind(type(spec), kind, call))
        if self._closed and layer.group:
            raise HalError("this step is closed: its pool has gone on to other work")
        if layer_set not in self._plans:
            raise HalError(f"its cache group {layer.group and layer.group.name!r} was not planned")
        if self._before is not None and layer.name not in self._before:
            raise HalError("the step that this one was planned after has not run it yet")
        if self._cut and layer.group is None:
            raise HalError("a cut row would lose keys without a cache: split with cut_rows=False")
        tokens = self._live.tokens
        if layer_set.has_state and tokens and layer.name in self._done and not driver.capturing():
            raise HalError("it has state, and has already run on this step")
        if self._bucket and driver.capturing():  # a replay may bring more than this batch
            tokens = self._bucket.tokens
        form = layer_set.staging.check(call, out, tokens, self._keys)
        if form.keys < self.most_keys:
            self.most_keys = form.keys
        spec.check_call(call, driver.device)
        if layer.owner and isinstance(spec, PagedSpec) and spec.written(call)[0]:
            raise HalError(f"it reads the cache of {layer.owner.name!r}, so its keys must be None")
        if layer_set.takes_indices and self._host_checks and not driver.capturing():
            assert isinstance(spec, SparseAttention) and isinstance(call, SparseCall)
            check_indices(spec, call, self._live)
        if layer_set.quantised and tokens:
            scales = {part: getattr(call, f"{part}_scale") for part in layer_set.quantised}
            graph = (self._lane.number, self._bucket) if driver.capturing() else None
            self.context.scales.admit(layer, scales, graph)
        return form

    def _attend(
        self, layer: Layer, layer_set: LayerSet, call: Call, stream: torch.Stream | None
    ) -> None:
        launches, locations, _ = self._plans[layer_set]
        cache, workspace = layer.cache, self._lane.workspace
        if layer_set.write and locations is not None and launches:
            values, scales = layer.spec.written(call)  # type: ignore[attr-defined]
            if values:
                dense = self._bucket is None and not layer_set.sharded
                layer_set.write.run(None, Write(values, scales, locations, dense), cache, workspace)
        if layer_set.second_scratch is not None and len(launches) == 2:
            # They share nothing that either writes, and one fills the processors that the other
            # leaves idle at its start and its end.
            long, short = launches
            written = None if stream is None else stream.record_event()
            _run(long, layer_set, call, cache, workspace)
            second = self._lane.workspace_from(layer_set.second_scratch)
            with self._lane.aside(stream, written):
                _run(short, layer_set, call, cache, second)
            return
        for launch in launches:
            _run(launch, layer_set, call, cache, workspace)

    def _advance(self, layer: Layer, layer_set: LayerSet, call: Call, verified: bool) -> None:
        """Run a state layer. Rows that the host has not `verified` are checked on the device."""
        faults, workspace = self.context.faults, self._lane.workspace
        call.fault = faults.cells[layer.name]
        for launch in self._plans[layer_set].launches:
            spans = launch.span_check if SPAN in layer.cache else None
            if spans is None or (spans.all_padding and not self.context.driver.capturing()):
                _run(launch, layer_set, call, layer.cache, workspace)
            elif verified:
                _run(launch, layer_set, call, layer.cache, workspace)
                spans.record(layer)
            else:
                run = partial(_run, launch, layer_set, call, layer.cache, workspace)
                spans.run(layer, run, call.out, faults)

    def _verify(self, layer: Layer, layer_set: LayerSet) -> bool:
        """Whether the layer has rows that the host could check. It refuses any that is wrong."""
        slots, live = self._plans[layer_set].slots, self._live
        if slots is None or self.context.driver.capturing():
            return False
        rows = zip(live.past.tolist(), live.new.tolist(), live.drafts.tolist())
        history.verify(layer, slots.sources.tolist(), list(rows))
        return True

    def _remember(self, layer: Layer, layer_set: LayerSet) -> None:
        slots, live = self._plans[layer_set].slots, self._live
        if slots is not None and SPAN not in layer.cache:
            ends = zip(live.ends.tolist(), live.drafts.tolist())
            history.remember(layer, slots.own.tolist(), list(ends))
            _, positions, targets = slots.snapshots.T.tolist()
            history.remember(layer, targets, [(position, 0) for position in positions])

    def replay(self, graph: Callable[[], None], captured: Dispatcher) -> None:
        """Run a graph of another step's calls, with the checks that the calls would have made."""
        layers, layer_sets = self.context.layers, self.context.layer_sets
        with self._lane:
            self.require_replayable(captured)
            names = captured._done if self._host_checks else ()
            verified = [name for name in names if self._verify(layers[name], layer_sets[name])]
            if (stream := self.context.driver.stream()) is not None:
                self._lane.enter(stream)  # the step may have been planned on another
            graph()
            for name in verified:
                self._remember(layers[name], layer_sets[name])
            self._mark(captured._done)

    def require_replayable(self, captured: Dispatcher) -> None:
        self._require_current()
        if self._lane is not captured._lane or self._bucket != captured._bucket:
            raise HalError(
                f"this graph replays steps of its runtime's lane {captured._lane.number} with "
                f"{captured._bucket}, not of lane {self._lane.number} with {self._bucket}"
            )
        if self._before is not None:
            raise HalError("a graph cannot replay a step that was planned with after=")
        if self._closed or self._done:
            raise HalError("this step is closed, or has already run")
        if self._keys > captured.most_keys:
            raise HalError(f"the step has {self._keys} keys, and k and v hold {captured.most_keys}")

    def layers_left(self) -> list[str]:
        layers, done = self.context.layers, self._done
        if len(done) == len(layers):
            return []
        return [name for name, layer in layers.items() if layer.group and name not in done]

    def mark_run(self) -> None:
        with self._lane:
            self._require_current()
            self._mark(self.context.layers)

    def close(self) -> torch.Stream | None:
        self._closed = True
        if not self.layers_left():
            return self._lane.stream
        with self._lane.in_use:  # waits for a call that another thread is making
            return self._lane.stream

    def _mark(self, names: Iterable[str]) -> None:
        """These layers ran in a graph, on the current stream."""
        event = None
        if (stream := self.context.driver.stream()) is not None:
            self._lane.enter(stream)
            event = stream.record_event() if self._followed else None
        self._done.update(dict.fromkeys(names, event))

    def _require_current(self) -> None:
        if self.handle is NO_HANDLE:
            raise HalError(RETIRED)


def _wrong_kind(spec: type[Spec], kind: type, call: object) -> str:
    if issubclass(spec, kind):
        return f"it takes a {spec.call_type.__name__}, not a {type(call).__name__}"
    return f"it is a {spec.__name__}, and this call is for {kind.__name__}"


def _run(launch: Launch, layer_set: LayerSet, call: Call, cache: Cache, workspace: Tensor) -> None:
    """A kernel that needs its rows adjacent gets a view of them, or a copy if they lie apart."""
    kernel, plan, tokens, _ = launch
    if tokens is None:
        return kernel.run(plan, call, cache, workspace)
    own = copy(call)
    by_token = (arg.name for arg in layer_set.staging.args if arg.leading == "tokens")
    for name in [*by_token, "out", "lse"]:
        if (tensor := getattr(call, name)) is not None:
            setattr(own, name, tensor[tokens])
    kernel.run(plan, own, cache, workspace)
    if isinstance(tokens, Tensor):
        call.out[tokens] = own.out
        if call.lse is not None and own.lse is not None:
            call.lse[tokens] = own.lse
