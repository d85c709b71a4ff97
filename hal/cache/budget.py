"""How many pages and slots there are, and where each part lies in one allocation."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from hal.cache.groups import Group
from hal.errors import INT32_MAX, HalError, require_int
from hal.limits import Limits
from hal.utils.fields import ByGroup, for_group

UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


class Alignment(NamedTuple):
    """In bytes."""

    whole: int
    part: int

    @staticmethod
    def asked(align: int | str | None, every_part: bool) -> "Alignment":
        size = 1 if align is None else require_int("align", parse_bytes("align", align))
        return Alignment(size, size if every_part else 1)


class Placement(NamedTuple):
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


def lay_out(groups: Mapping[str, Group], counts: Mapping[str, int], align: Alignment) -> Placement:
    offsets, size, start = {}, 0, align.whole
    for group in groups.values():
        for layer in group.owners:
            for name, part in layer.parts.items():
                offsets[layer.name, name] = size = round_up(size, math.lcm(part.align, align.part))
                size += counts[group.name] * part.bytes
                start = math.lcm(start, part.align)
    size = round_up(size, align.whole)
    return Placement(offsets, align=start, size=size, allocation=size + start if size else 0)


def most_units(group: Group) -> int:
    """Locations, page * page_size + offset, are int32."""
    return INT32_MAX // group.page_size


def count_units(
    groups: Mapping[str, Group],
    limits: Limits,
    num_pages: ByGroup[int] | None,
    num_slots: ByGroup[int] | None,
    memory: int | str | None,
    align: Alignment,
) -> dict[str, int]:
    """Pages or slots by group. Paged groups that were given none share `memory`."""
    counts: dict[str, int] = {}
    for name, group in groups.items():
        option = f"num_{group.unit}s"
        given = for_group(option, num_pages if group.paged else num_slots, name, groups)
        if given is not None:
            counts[name] = require_int(option, given, most=most_units(group))
        elif not group.paged:
            counts[name] = limits.rows
    unsized = [name for name in groups if name not in counts]
    if memory is None:
        if unsized:
            raise HalError(f"cache group {unsized[0]!r} needs num_pages= or memory=")
        return counts
    sequences = max([limits.rows, *(counts[n] for n, g in groups.items() if not g.paged)])
    enough = {name: _window_pages(groups[name], sequences, limits) for name in unsized}
    return share_memory(groups, counts, enough, parse_bytes("memory", memory), align)


def _window_pages(group: Group, sequences: int, limits: Limits) -> int:
    """For so many sequences, and the new tokens of a step, of which each row may begin a page."""
    decoding = sequences * group.held_by_a_sequence(limits.context, limits.drafts)
    return decoding + limits.tokens // group.virtual_page_size + limits.rows


def share_memory(
    groups: Mapping[str, Group],
    counts: Mapping[str, int],
    enough: Mapping[str, int],
    budget: int,
    align: Alignment,
) -> dict[str, int]:
    """The groups without a count get equal counts, as large as fit. But any whose window is
    narrower than another's gets no more than `enough`."""
    reach = {name: group.window or math.inf for name, group in groups.items() if name not in counts}
    most_of = {name: enough[name] for name in reach if reach[name] < max(reach.values())}

    def shares(pages: int) -> dict[str, int]:
        return {name: counts.get(name) or min(pages, most_of.get(name, pages)) for name in groups}

    def needed(pages: int) -> int:
        return lay_out(groups, shares(pages), align).allocation

    if needed(1) > budget:
        least = ", ".join(f"{counts.get(n, 1)} {g.unit}s in {n!r}" for n, g in groups.items())
        raise HalError(f"memory is {budget} bytes, and the least is {needed(1)}, for {least}")
    most = min((most_units(groups[name]) for name in reach), default=1)
    return shares(bisect_right(range(1, most + 1), budget, key=needed))
