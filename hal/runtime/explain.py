"""The text of `Runtime.explain`."""

from collections.abc import Iterator

from hal.ops.base import Spec
from hal.ops.span import SPAN
from hal.plugins.kernel import Kernel
from hal.runtime.choice import Choice
from hal.runtime.context import Context
from hal.runtime.layer_sets import LayerSet


def explain(context: Context, merge: Choice) -> str:
    lines = [f"{context.driver}, {context.dtype}"]
    for layer_set in dict.fromkeys(context.layer_sets.values()):
        lines += _layers(layer_set, context.device_lengths)
    lines += [line.strip() for line in _decisions(merge, waits=False)]
    lines += ["An out= whose addresses span some of an input's is written through a copy."]
    return "\n".join(lines)


def _layers(layer_set: LayerSet, device_lengths: bool) -> Iterator[str]:
    choice, names = layer_set.choice, [layer.name for layer in layer_set.layers]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    yield f"{', '.join(map(str, names[:3]))}{more}: {choice.spec}"
    yield from _decisions(choice, waits=device_lengths and layer_set.group is not None)
    yield from dict.fromkeys(f"  {k.name} {k.note}" for k in choice.all if k.note)
    if choice.alignment > 1:
        yield (
            "  copies an activation whose last axis is not dense, or is aligned to less than "
            f"{choice.alignment} bytes or its own size"
        )
    for layer in layer_set.layers:
        if layer.bare:
            yield f"  {layer.name} has a bare state: written every step, no drafts"
        if SPAN in layer.parts and layer.cache and SPAN not in layer.cache:
            yield f"  {layer.name} has no {SPAN!r}: only the host can check its past"


def _decisions(choice: Choice, waits: bool) -> Iterator[str]:
    """`waits` is whether to say which kernels wait for lengths that are on the device."""
    for decision in choice.decisions:
        if decision.backup:  # its note says so if it serves
            continue
        kernel, indent = decision.kernel, "  " * (1 + decision.depth)
        role = kernel.setup.role
        job = role if kernel.spec == choice.spec else f"{role} of {kernel.spec}"
        yield f"{indent}{job}: {kernel.name}{' (fallback)' if decision.fallback else ''}"
        for other, reason in decision.declined.items():
            yield f"{indent}  {other.name} declined: {reason}"
        if kernel.adjacent:
            yield f"{indent}  copies its rows' tokens when other rows lie between them"
        if waits and not decision.depth and role in ("long", "short"):
            yield from (f"{indent}  {line}" for line in _wait(choice.kernels[role]))


def _wait(kernel: Kernel[Spec]) -> Iterator[str]:
    if kernel.host_lengths:
        yield "needs lengths on the host: its steps wait for the device"
    elif kernel.host_past:
        yield "needs past on the host: its steps wait for a row that known_past leaves out"
