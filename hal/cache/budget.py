"""How many pages and slots there are, and where each part lies in one pool."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from hal.cache.groups import Group
from hal.errors import INT32_MAX, HalError, require_int
from hal.fields import ByGroup, for_group

UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


class Alignment(NamedTuple):
    """In bytes."""

    pool: int
    part: int

    @staticmethod
    def asked(align: int | str | None, every_part: bool) -> "Alignment":
        size = 1 if align is None else require_int("align", parse_bytes("align", align))
        return Alignment(size, size if every_part else 1)


class Pool(NamedTuple):
    offsets: dict[tuple[str, str], int]  # by layer and part, from the aligned start
    align: int
    size: int  # from the aligned start
    allocation: int  # with room to find that start


def parse_bytes(name: str, value: int | str) -> int:
    if not isinstance(value, str):
        return require_int(name, value, most=2**63 - 1)
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*", value.lower())
    if not found or found[2] not in UNITS:
        raise HalError(f"{name} is {value!r:.80}, and must be bytes or a size such as '40GiB'")
    return int(Fraction(found[1]) * UNITS[found[2]])


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def lay_out(groups: Mapping[str, Group], counts: Mapping[str, int], align: Alignment) -> Pool:
    offsets, size, start = {}, 0, align.pool
    for group in groups.values():
        for layer in group.owners:
            for name, part in layer.parts.items():
                offsets[layer.name, name] = size = round_up(size, math.lcm(part.align, align.part))
                size += counts[group.name] * part.bytes
                start = math.lcm(start, part.align)
    size = round_up(size, align.pool)
    return Pool(offsets, start, size, size + start if size else 0)


def most_units(group: Group) -> int:
    """Locations, page * page_size + offset, are int32."""
    return INT32_MAX // group.page_size


def count_units(
    groups: Mapping[str, Group],
    rows: int,
    num_pages: ByGroup[int] | None,
    num_slots: ByGroup[int] | None,
    memory: int | str | None,
    align: Alignment,
) -> dict[str, int]:
    """Pages or slots by group. Paged groups that were given none share `memory` equally."""
    counts: dict[str, int] = {}
    for name, group in groups.items():
        option = f"num_{group.unit}s"
        given = for_group(option, num_pages if group.paged else num_slots, name, groups)
        if given is not None:
            counts[name] = require_int(option, given, most=most_units(group))
        elif not group.paged:
            counts[name] = rows
    unsized = [name for name in groups if name not in counts]
    if memory is None:
        if unsized:
            raise HalError(f"cache group {unsized[0]!r} needs num_pages= or memory=")
        return counts

    def needed(pages: int) -> int:
        return lay_out(groups, counts | dict.fromkeys(unsized, pages), align).allocation

    budget = parse_bytes("memory", memory)
    if needed(1) > budget:
        least = ", ".join(f"{counts.get(n, 1)} {g.unit}s in {n!r}" for n, g in groups.items())
        raise HalError(f"memory is {budget} bytes, and the least is {needed(1)}, for {least}")
    most = min((most_units(groups[name]) for name in unsized), default=1)
    return counts | dict.fromkeys(unsized, bisect_right(range(1, most + 1), budget, key=needed))
