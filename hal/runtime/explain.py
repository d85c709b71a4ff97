"""The text of `Runtime.explain`."""

from collections.abc import Sequence

from hal.ops.span import SPAN
from hal.runtime.choice import Choice
from hal.runtime.dispatch import Context, Service


def explain(context: Context, services: Sequence[Service], merge: Choice) -> str:
    lines = [f"{context.driver}, {context.dtype}"]
    for service in services:
        names = [layer.name for layer in service.layers]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines += [f"{', '.join(map(str, names[:3]))}{more}: {service.choice.spec}"]
        lines += service.choice.notes
        lines += dict.fromkeys(f"  {k.name} {k.note}" for k in service.choice.all if k.note)
        if service.choice.alignment > 1:
            lines += [
                "  copies an activation whose last axis is not dense, or is aligned to less than "
                f"{service.choice.alignment} bytes or its own size"
            ]
        for layer in service.layers:
            if layer.bare:
                lines += [f"  {layer.name} has a bare state: written every step, no drafts"]
            if SPAN in layer.parts and layer.cache and SPAN not in layer.cache:
                lines += [f"  {layer.name} has no {SPAN!r}: only the host can check its past"]
    lines += [note.strip() for note in merge.notes]
    lines += ["An out= whose addresses span some of an input's is written through a copy."]
    return "\n".join(lines)
