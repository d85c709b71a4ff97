"""The figures of a plan, as JSON. docs/planner.md explains each key."""

import math
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch

from hal.cache.budget import Alignment, lay_out
from hal.cache.describe import describe, dtype_name
from hal.cache.groups import Group, Layer
from hal.ops.base import Spec, StateSpec
from hal.ops.compressor import Compressor
from hal.ops.indexer import Indexer
from hal.ops.ring import RingSpec


def rates(groups: Mapping[str, Group], dtype: torch.dtype) -> dict[str, int]:
    """Bytes for each token and each sequence, before any rounding to pages or alignment."""
    conv = recurrent = ring = 0
    paged: dict[str, Fraction] = defaultdict(Fraction)  # tokens may share a compressed entry
    for group in groups.values():
        for layer in group.owners:
            spec, size = layer.spec, _unit_bytes(layer)
            if isinstance(spec, RingSpec):
                recurrent += spec.exported_part(dtype).bytes
                ring += size - layer.standard["state"].bytes
            elif isinstance(spec, StateSpec):
                conv += spec.exported_part(dtype).bytes
                ring += size - spec.exported_part(dtype).bytes
            else:
                paged[_paged_kind(spec, group)] += Fraction(size, group.page_size)
    full, sliding = math.ceil(paged["full"]), math.ceil(paged["sliding"])
    return {
        "kv_bytes_per_token": full + sliding,
        "kv_full_bytes_per_token": full,
        "kv_sliding_bytes_per_token": sliding,
        "indexer_bytes_per_token": math.ceil(paged["indexer"]),
        "compressor_bytes_per_token": math.ceil(paged["compressor"]),
        "state_bytes_per_sequence": conv + recurrent,
        "conv_bytes_per_sequence": conv,
        "recurrent_bytes_per_sequence": recurrent,
        "ring_bytes_per_sequence": ring,
    }


def totals(
    groups: Mapping[str, Group], counts: Mapping[str, int] | None, align: Alignment
) -> dict[str, int | None]:
    if counts is None:
        return dict.fromkeys(("cache_bytes", "padding_bytes", "total_bytes"))
    total = lay_out(groups, counts, align).allocation
    used = sum(counts[name] * group_bytes(group) for name, group in groups.items())
    return {"cache_bytes": used, "padding_bytes": total - used, "total_bytes": total}


def group_bytes(group: Group) -> int:
    """Of one page or slot, over all the group's layers."""
    return sum(map(_unit_bytes, group.owners))


def alike_layers(
    groups: Mapping[str, Group], dtype: torch.dtype, align: Alignment
) -> list[dict[str, Any]]:
    entries: dict[tuple[Spec, Layer | None], dict[str, Any]] = {}
    for group in groups.values():
        for layer in group.layers:
            parts = {
                name: {
                    "shape": list(part.shape),
                    "dtype": dtype_name(part.dtype),
                    "bytes": part.bytes,
                    "align": math.lcm(part.align, align.part),
                }
                for name, part in layer.parts.items()
            }
            entry: dict[str, Any] = {
                "names": [],
                "spec": describe(layer.spec, dtype),
                "group": group.name,
                "shares": layer.owner.name if layer.owner else None,
                "parts": {} if layer.owner else parts,
            }
            entries.setdefault((layer.spec, layer.owner), entry)["names"].append(layer.name)
    return list(entries.values())


def _paged_kind(spec: Spec, group: Group) -> str:
    if isinstance(spec, Indexer):
        return "indexer"
    if isinstance(spec, Compressor):
        return "compressor"
    return "sliding" if group.window else "full"


def _unit_bytes(layer: Layer) -> int:
    return sum(part.bytes for part in layer.parts.values())
