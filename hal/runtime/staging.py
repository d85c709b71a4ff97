"""Checking a call's tensors, and giving kernels ones that they can use."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from hal.errors import INT32_MAX
from hal.ops.arguments import check_tensor
from hal.ops.base import Arg, Call, Spec
from hal.runtime import tensor_guards
from hal.utils.tensors import check_writable, is_aligned


@dataclass(slots=True)
class Form:
    """What follows from the shapes, strides, types and alignments of a call's tensors."""

    tokens: int  # that every tensor with that axis holds
    keys: int
    unaligned: tuple[str, ...]  # arguments to copy
    extent: int  # bytes from the first element of `out` to past its last
    inputs: tuple[tuple[str, int], ...]  # the arguments that `out` could overlap, and their extents
    direct: bool  # `out` was given, and kernels can write it
    shape: tuple[int, ...]  # of the output


NO_FORM = Form(-1, -1, (), 0, (), False, ())  # holds no step


class Staging:
    """For the layers of one spec. They mostly bring the same form, so the last is remembered."""

    def __init__(self, spec: Spec, dtype: torch.dtype, device: torch.device, align: int) -> None:
        self.args = spec.arguments()
        self._out = Arg("out", spec.output_shape(), dtype=spec.output_dtype or dtype)
        self._dtype, self._device, self._align = dtype, device, align
        read = attrgetter(*(arg.name for arg in self.args))
        self._inputs = read if len(self.args) > 1 else lambda call: (read(call),)
        self._addressed = [not arg.parameter for arg in (*self.args, self._out)]
        self._last: tuple[tensor_guards.Guard, list[Any], Form] = tensor_guards.never, [], NO_FORM

    def check(self, call: Call, out: Tensor | None, tokens: int, keys: int) -> Form:
        tensors, (alike, known, form) = (*self._inputs(call), out), self._last
        signature = known if alike(tensors) else self._signature(tensors)
        if signature != known or tokens > form.tokens or keys > form.keys:
            form = self._describe(tensors, tokens, keys)
            if signature:
                self._last = (
                    tensor_guards.guard_for(tensors, self._addressed, self._align),
                    signature,
                    form,
                )
        elif out is not None and not torch.is_inference_mode_enabled() and out.is_inference():
            check_writable(out)
        return form

    def _signature(self, tensors: tuple[Any, ...]) -> list[Any]:
        """All that a form follows from. Empty if one of them is not a dense tensor."""
        align = self._align
        try:
            return [
                t is None or (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % align)
                for t in tensors
            ]
        except (AttributeError, RuntimeError, TypeError):
            return []

    def _describe(self, tensors: tuple[Any, ...], tokens: int, keys: int) -> Form:
        least, room = {"tokens": tokens, "keys": keys}, {"tokens": INT32_MAX, "keys": INT32_MAX}
        unaligned, out = [], tensors[-1]
        for arg, tensor in zip((*self.args, self._out), tensors):
            if tensor is None and (arg.optional or arg is self._out):
                continue
            check_tensor(arg, tensor, least.get(arg.leading or "", 0), self._dtype, self._device)
            if arg.leading:
                room[arg.leading] = min(room[arg.leading], len(tensor))
            if not arg.parameter and not is_aligned(tensor, self._align):
                unaligned.append(arg.name)
        if out is not None:
            check_writable(out)
        inputs = zip(() if out is None else self.args, tensors)
        return Form(
            tokens=room["tokens"],
            keys=room["keys"],
            unaligned=tuple(name for name in unaligned if name != "out"),
            extent=_extent(out),
            inputs=tuple((arg.name, n) for arg, t in inputs if (n := _extent(t))),
            direct=out is not None and "out" not in unaligned,
            shape=(len(tensors[0] if out is None else out), *self._out.shape),
        )

    def stage(self, call: Call, out: Tensor | None, form: Form, written: int, lse: bool) -> None:
        """Make the call ready for kernels: copy what is unaligned, and give it outputs that are
        none of its inputs.

        Kernels write at least the first `written` tokens, and the others are cleared.
        """
        if out is not None and (not form.direct or self._overlaps(call, out, form)):
            out = None
        for name in form.unaligned:
            setattr(call, name, getattr(call, name).clone(memory_format=torch.contiguous_format))
        length = form.shape[0]
        if out is None:
            out = torch.empty(*form.shape, dtype=self._out.dtype, device=self._device)
            if written < length:
                out[written:].zero_()
        call.out = out
        if lse:
            call.lse = torch.empty(length, form.shape[1], dtype=torch.float32, device=self._device)
            if written < length:
                call.lse[written:].fill_(-torch.inf)

    def _overlaps(self, call: Call, out: Tensor, form: Form) -> bool:
        begin = out.data_ptr()
        end = begin + form.extent
        for name, extent in form.inputs:
            if begin - extent < getattr(call, name).data_ptr() < end:
                return True
        return False


def _extent(tensor: Tensor | None) -> int:
    if tensor is None or not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()
