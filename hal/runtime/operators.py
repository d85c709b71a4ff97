"""The calls as `torch.library` operators, which `torch.compile` keeps whole in its graph.

A step reaches an operator as a handle, so it is an input of the graph and another causes no
compilation. Caches are no inputs at all. Instead every operator declares that it changes the
runtime's handle, which keeps the calls in their order, and those whose results go unused.

Dynamo traces `Tracer` and the `trace_` functions, and eager calls use nothing here.
"""

from operator import index
from typing import Any

import torch
from torch import Tensor

from hal.errors import HalError
from hal.ops.base import Call
from hal.ops.paged import Scale
from hal.runtime.context import Context
from hal.runtime.dispatch import RETIRED, Dispatcher
from hal.runtime.handles import target_of
from hal.utils.fields import Ints

# `names` are those of the tensors and then of the numbers, with spaces between. The first tensor
# gives the output its length. An LSE that was not asked for is empty.
CALL = "Tensor(a!) runtime, Tensor step, int layer, str names, Tensor[] tensors, float[] numbers"
OPERANDS = Tensor, int, float, type(None)
SCHEMAS = {
    "call": f"({CALL}, bool lse, int[] shape, ScalarType dtype) -> (Tensor, Tensor)",
    "call_out": f"({CALL}, bool lse, Tensor(b!) out) -> Tensor",
    "merge": "(Tensor runtime, Tensor[] parts) -> (Tensor, Tensor)",
    "write": "(Tensor(a!) runtime, int layer, str names, Tensor[] tensors, float[] numbers) -> ()",
}
for _name, _schema in SCHEMAS.items():
    # An operator launches what its step's plan says, so a graph of Inductor's must not record it.
    torch.library.define(f"hal::{_name}", _schema, tags=[torch.Tag.cudagraph_unsafe])


class Tracer:
    """Stands in for a step's dispatcher while Dynamo traces a call."""

    def __init__(self, step: Dispatcher) -> None:
        self._step = step

    def run(self, layer: str, kind: type, call: Call, out: Tensor | None) -> Tensor:
        return self._call(layer, kind, call, out, lse=False)[0]

    def attend(
        self, layer: str, kind: type, call: Call, out: Tensor | None, lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        results = self._call(layer, kind, call, out, lse)
        return results if lse else results[0]

    def _call(
        self, layer: str, kind: type, call: Call, out: Tensor | None, lse: bool
    ) -> tuple[Tensor, Tensor]:
        step, given = self._step, call.arguments()
        traced = step.context.traced.get(layer)
        if not (
            traced is not None
            and issubclass(traced.kind, kind)
            and isinstance(call, traced.kind.call_type)
            and isinstance(given[traced.first], Tensor)
            and all(isinstance(value, OPERANDS) for value in given.values())
        ):
            from hal.runtime.uncompiled import run_eagerly  # which loads Dynamo

            return run_eagerly(step, layer, kind, call, out, lse)  # type: ignore[no-any-return]
        operands = _flattened({traced.first: None} | given)
        # `index` keeps a layer's numbers static where the tensors' sizes are dynamic.
        arguments = step.context.handle, step.handle, index(traced.number), *operands, lse
        if out is not None:
            return out, torch.ops.hal.call_out(*arguments, out)
        shape = [index(size) for size in traced.shape]
        return torch.ops.hal.call(*arguments, shape, traced.dtype)  # type: ignore[no-any-return]


def trace_merge(
    context: Context, parts: tuple[Tensor, ...], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    merged, lse = torch.ops.hal.merge(context.handle, [part.detach() for part in parts])
    if out is not None and out.shape != merged.shape:
        raise HalError("out must have the shape of out_a")
    return merged if out is None else out.copy_(merged), lse


def trace_write(
    context: Context,
    layer: str,
    values: tuple[Tensor, Tensor],
    scales: tuple[Scale, Scale],
    locations: Ints,
) -> None:
    if layer not in context.traced:
        raise HalError(f"no layer is named {layer!r}")
    given = dict(zip(("k", "v", "k_scale", "v_scale"), (*values, *scales)))
    given["locations"] = torch.as_tensor(locations)
    torch.ops.hal.write(context.handle, index(context.traced[layer].number), *_flattened(given))


def _flattened(given: dict[str, Any]) -> tuple[str, list[Tensor], list[float]]:
    tensors = {name: x.detach() for name, x in given.items() if isinstance(x, Tensor)}
    numbers = {name: x for name, x in given.items() if x is not None and name not in tensors}
    return " ".join([*tensors, *numbers]), [*tensors.values()], [*map(float, numbers.values())]


def _named(names: str, tensors: list[Tensor], numbers: list[float]) -> dict[str, Any]:
    return dict(zip(names.split(), [*tensors, *numbers]))


def _run(
    step: Tensor, layer: int, given: dict[str, Any], out: Tensor | None, lse: bool
) -> tuple[Tensor, Tensor]:
    if (lane := target_of(step)) is None:
        raise HalError(RETIRED)
    found = lane.step.context.numbered[layer]
    call_type = found.spec.call_type
    call = call_type(**dict.fromkeys(call_type.__match_args__) | given)
    out = lane.step.run(found.name, object, call, out, lse)
    return out, call.lse if lse else _lse_like(out, lse)


def _lse_like(out: Tensor, lse: bool) -> Tensor:
    return out.new_empty(out.shape[:2] if lse else 0, dtype=torch.float32)


@torch.library.impl("hal::call", "default")
def _call(
    runtime: Tensor,
    step: Tensor,
    layer: int,
    names: str,
    tensors: list[Tensor],
    numbers: list[float],
    lse: bool,
    shape: list[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return _run(step, layer, _named(names, tensors, numbers), None, lse)


@torch.library.register_fake("hal::call")
def _call_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    *_, tensors, _, lse, shape, dtype = arguments
    out = tensors[0].new_empty(tensors[0].shape[0], *shape, dtype=dtype)
    return out, _lse_like(out, lse)


@torch.library.impl("hal::call_out", "default")
def _call_out(
    runtime: Tensor,
    step: Tensor,
    layer: int,
    names: str,
    tensors: list[Tensor],
    numbers: list[float],
    lse: bool,
    out: Tensor,
) -> Tensor:
    return _run(step, layer, _named(names, tensors, numbers), out, lse)[1]


@torch.library.register_fake("hal::call_out")
def _call_out_shapes(*arguments: Any) -> Tensor:
    *_, lse, out = arguments
    return _lse_like(out, lse)


@torch.library.impl("hal::merge", "default")
def _merge(runtime: Tensor, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return target_of(runtime).merge(*parts)  # type: ignore[no-any-return]


@torch.library.register_fake("hal::merge")
def _merge_shapes(runtime: Tensor, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return parts[0].new_empty(parts[0].shape), _lse_like(parts[0], lse=True)


@torch.library.impl("hal::write", "default")
def _write(
    runtime: Tensor, layer: int, names: str, tensors: list[Tensor], numbers: list[float]
) -> None:
    target = target_of(runtime)
    target.write(target._context.numbered[layer].name, **_named(names, tensors, numbers))


@torch.library.register_fake("hal::write")
def _write_shapes(*arguments: Any) -> None:
    return None
