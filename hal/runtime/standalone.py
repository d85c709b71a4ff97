"""The two calls that need no step: merging attention results, and writing keys."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hal.cache.groups import Layer
from hal.cache.scales import quantised_parts
from hal.errors import HalError
from hal.ops.arguments import check_tensor
from hal.ops.base import Arg, Spec
from hal.ops.entries import EntrySpec
from hal.ops.merge import MergeCall
from hal.ops.paged import PagedSpec, Scale, Write, check_scale
from hal.plugins.kernel import Kernel
from hal.runtime.context import Context
from hal.utils.deferred import download
from hal.utils.fields import Array, Ints, as_ints, first_repeat, require_range
from hal.utils.tensors import aligned, check_writable, to_device


@torch.no_grad()
def merge(
    kernel: Kernel[Spec],
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if not isinstance(out_a, Tensor) or out_a.dim() != 3:
        raise HalError(f"out_a must be a tensor [T, H, D], not {getattr(out_a, 'shape', out_a)!r}")
    shape, device = tuple(out_a.shape), kernel.device
    for name, part in ("out_a", out_a), ("out_b", out_b), ("out", out_a if out is None else out):
        check_tensor(Arg(name, shape, None, parameter=True), part, 0, torch.float32, device)
    for name, part in ("lse_a", lse_a), ("lse_b", lse_b):
        check_tensor(Arg(name, shape[:2], None), part, 0, torch.float32, device)
    if out is not None:
        check_writable(out)
    inputs = out_a, lse_a, out_b, lse_b
    others = {x.untyped_storage().data_ptr() for x in inputs if x is not out}
    direct = out is not None and out is not out_b and out.untyped_storage().data_ptr() not in others
    target = out if direct and out is not None else out_a.new_empty(shape)
    call = MergeCall(*inputs, target, lse_a.new_empty(shape[:2]))
    if call.lse.numel():
        kernel.run(None, call, {}, out_a.new_empty(kernel.workspace, dtype=torch.uint8))
    return target if out is None or direct else out.copy_(target), call.lse


@torch.no_grad()
def write(
    context: Context,
    layer: Layer,
    tensors: tuple[Tensor, Tensor],
    scales: tuple[Scale, Scale],
    locations: Ints,
) -> None:
    device = context.driver.device
    if not isinstance(layer.spec, PagedSpec) or layer.group is None:
        raise HalError(f"layer {layer.name!r} is a {type(layer.spec).__name__}, and has no pages")
    if isinstance(layer.spec, EntrySpec):
        raise HalError(f"layer {layer.name!r}: only a step writes a {type(layer.spec).__name__}")
    if layer.owner:
        raise HalError(f"layer {layer.name!r} only reads the cache of {layer.owner.name!r}")
    where = _locations(locations, layer.group.count * layer.group.page_size, context)
    for name, tensor, scale, part in zip("kv", tensors, scales, layer.standard.values()):
        check_tensor(Arg(name, part.shape[1:]), tensor, len(where), context.dtype, device)
        check_scale(f"{name}_scale", scale, part.dtype, device)
    if len(where):
        by_part = dict(zip(layer.standard, scales))
        graph = (-1, None) if context.driver.capturing() else None  # which no plan follows
        context.scales.admit(layer, {part: by_part[part] for part in quantised_parts(layer)}, graph)
        kernel = context.layer_sets[layer.name].choice.kernels["write"]
        values = {name: aligned(t, kernel.alignment) for name, t in zip(layer.standard, tensors)}
        call = Write(values, by_part, where, dense=False)
        kernel.run(None, call, layer.cache, where.new_empty(kernel.workspace, dtype=torch.uint8))


def _locations(given: Ints, cells: int, context: Context) -> Tensor:
    """As int32 on the device. Values that are already there are checked later."""
    if not (capturing := context.driver.capturing()):
        context.deferred.run()
    device = context.driver.device
    if isinstance(given, Tensor) and given.device.type != "cpu":
        if given.device != device or given.dim() != 1 or given.dtype not in (torch.int, torch.long):
            raise HalError(
                f"locations is {given.dtype} {list(given.shape)} on {given.device}, and must be "
                f"int32 or int64 [tokens] on {device} or the CPU"
            )
        if capturing:
            return given.clamp(-1, cells).to(torch.int32)
        if not context.checking:
            context.deferred.add(partial(_checked, download(given), cells))
            return given.clamp(-1, cells).to(torch.int32)
        given = given.cpu()
    return to_device(_checked(given, cells).astype(np.int32), device)


def _checked(given: Ints, cells: int) -> Array:
    found = as_ints("locations", given).clip(-1)
    used = found[found >= 0]
    require_range("a location", used, cells - 1, "pages * page_size", None)
    if len(twice := first_repeat(used)):
        raise HalError(f"location {used[twice[0]]} is written twice")
    return found
