"""Copying pages and slots inside one runtime."""

from collections.abc import Mapping
from typing import Any

import torch

from hal.cache.groups import Group
from hal.errors import HalError
from hal.utils.fields import Array, as_ints, first_repeat, for_group, require_range
from hal.utils.tensors import as_bits, to_device


def copy_units(groups: Mapping[str, Group], pairs: Any, device: torch.device, paged: bool) -> None:
    """Of the groups with pages, or of those with slots. Nothing is copied if any is refused."""
    wanted, other = ("pages", "slots") if paged else ("slots", "pages")
    moves = []
    for group in groups.values():
        given = for_group("pairs", pairs, group.name, groups)
        if given is None:
            continue
        if group.paged == paged:
            moves.append((group, _pairs(group, given)))
        elif isinstance(pairs, Mapping):
            raise HalError(f"cache group {group.name!r} has {other}: use copy_{other}")
    if not any(group.paged == paged for group in groups.values()):
        raise HalError(f"no cache group has {wanted}")
    for group, found in moves:
        sources, targets = to_device(found.T, device)
        for layer in group.owners:
            if layer.left:
                layer.left |= {b: layer.left[a] for a, b in found.tolist() if a in layer.left}
            for part in map(as_bits, layer.cache.values()):
                part[targets] = part[sources]


def _pairs(group: Group, given: Any) -> Array:
    found = as_ints("pairs", given, axes=2)
    if len(found) and found.shape[1] != 2:
        raise HalError(f"a pair is (source, target), not {found[0].tolist()}")
    found = found.reshape(-1, 2)
    check_units(group, found[:, 0], distinct=False)
    check_units(group, found[:, 1], distinct=True)
    return found


def check_units(group: Group, units: Array, distinct: bool) -> None:
    limit = f"{group.name!r} has {group.count}"
    require_range(f"a {group.unit}", units, group.count - 1, limit, None)
    if distinct and len(twice := first_repeat(units)):
        raise HalError(f"{group.unit} {units[twice[0]]} of {group.name!r} is named twice")
