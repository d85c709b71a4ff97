"""A sequence's caches in one form for every driver and page size; docs/transfer.md has it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal.cache import envelope, history
from hal.cache.copies import check_units
from hal.cache.envelope import Only, Portion
from hal.cache.groups import Group, Layer
from hal.cache.scales import Scales, quantised_parts
from hal.cache.signature import Signature
from hal.errors import HalError, require_int
from hal.ops.base import Cache, Part, StateSpec
from hal.ops.paged import PagedSpec
from hal.ops.ring import RingSpec
from hal.ops.span import SPAN, span_after
from hal.utils.fields import Array, as_ints, for_group, on_host


class _Place(NamedTuple):
    """Where a layer's share of a sequence lies: in a slot, or in pages from a first entry on."""

    layer: Layer
    forms: dict[str, Part]  # of its exported tensors, by part
    slot: int = 0
    pages: Array = np.zeros(0, np.int64)
    first: int = 0

    @property
    def entries(self) -> int:
        return next(iter(self.forms.values())).shape[0]

    def key(self, part: str) -> str:
        return _key(self.layer, part)

    def read(self, length: int) -> Cache:
        layer = self.layer
        if isinstance(layer.spec, StateSpec):
            history.verify(layer, [self.slot], [(length, 0, 0)])
            slot = layer.access.read_slot(layer.cache, self.slot)
            return {"state": layer.spec.export_state(slot, length)}
        return layer.access.read_tokens(layer.cache, self.pages, self.first, self.entries)

    def write(self, length: int, values: Cache) -> None:
        layer, cache = self.layer, self.layer.cache
        if not isinstance(layer.spec, StateSpec):
            last = {part: sent[len(sent) - self.entries :] for part, sent in values.items()}
            layer.access.write_tokens(cache, self.pages, self.first, last)
            return
        slot = layer.access.read_slot(cache, self.slot)
        layer.spec.import_state(slot, length, values["state"])
        layer.access.write_slot(cache, self.slot, slot)
        if SPAN in cache:
            cache[SPAN][self.slot] = torch.tensor(span_after(length, 0)).int().item()
        elif values["state"].is_cpu:
            history.remember(layer, [self.slot], [(length, 0)])


class Transfer:
    def __init__(
        self,
        groups: Mapping[str, Group],
        context: int,
        dtype: torch.dtype,
        device: torch.device,
        scales: Scales,
    ) -> None:
        self._groups, self._context, self._dtype, self._device = groups, context, dtype, device
        self._signature, self._scales = Signature(groups, dtype), scales
        owners = (layer for group in groups.values() for layer in group.owners)
        self._scale_keys = {
            f"{layer.name}/{part}_scale": (layer.name, part)
            for layer in owners
            for part in quantised_parts(layer)
        }

    def export(
        self, length: int, *, pages: Any, slot: Any, identity: str | None, start: int, only: Only
    ) -> dict[str, Tensor]:
        length = require_int("length", length, 0, self._context)
        portion = Portion.asked(start, only, length)
        data = {"length": torch.tensor(length), "model": self._signature.tensor()}
        data |= portion.header()
        known = self._scales.known()
        for key, part in self._scale_keys.items():
            if part in known and portion.has(paged=True):
                data[key] = torch.tensor(known[part], dtype=torch.float32)
        for place in self._places(length, portion, pages, slot):
            data |= {place.key(part): values for part, values in place.read(length).items()}
        # Indexing keeps the axis order of an engine's own tensors, and safetensors takes one order.
        return envelope.sealed({key: x.contiguous() for key, x in data.items()}, identity)

    def restore(
        self,
        data: Mapping[str, Tensor],
        *,
        pages: Any,
        slot: Any,
        identity: str | None,
        start: int,
        only: Only,
    ) -> None:
        length, header = envelope.length_of(data, self._context), envelope.header_keys(data)
        self._signature.check(envelope.tensor(data, "model"))
        held, wanted = Portion.held(data, length), Portion.asked(start, only, length)
        self._require_held(wanted, held, length)
        places = list(self._places(length, wanted, pages, slot))
        forms = {
            _key(layer, part): form
            for group in self._groups.values()
            if held.has(group.paged)
            for layer in group.owners
            for part, form in self._forms(layer, length, held.start).items()
        }
        if extra := set(data) - {*header, *self._scale_keys, *forms}:
            names = sorted(extra, key=str)
            raise HalError(f"the sequence holds {names!r:.200}, which no layer here has")
        scales = {key: self._scale_keys[key] for key in data if key in self._scale_keys}
        for key, form in (forms | dict.fromkeys(scales, Part((), torch.float32))).items():
            found = envelope.tensor(data, key)
            if (found.shape, found.dtype) != (form.shape, form.dtype):
                raise HalError(
                    f"{key!r} is {found.dtype} {list(found.shape)}, and must be "
                    f"{form.dtype} {list(form.shape)}"
                )
        envelope.check(data, identity)
        for place in places:
            if isinstance(place.layer.spec, RingSpec):
                key = place.key("state")
                _require_fits(key, data[key], place.layer.standard["state"].dtype)
        if wanted.has(paged=True):
            self._scales.adopt({part: float(data[key]) for key, part in scales.items()})

        for place in places:
            values = {part: data[place.key(part)].detach().to(self._device) for part in place.forms}
            place.write(length, values)

    def _require_held(self, wanted: Portion, held: Portion, length: int) -> None:
        for group in self._groups.values():
            if wanted.has(group.paged) and not held.has(group.paged):
                raise HalError(
                    f"the export has only the sequence's {held.only}, and {group.name!r} needs "
                    f"more: import it with only={held.only!r}"
                )
            first = max(wanted.start, group.first_reached(length))
            if group.paged and wanted.has(paged=True) and first < held.start:
                raise HalError(
                    f"the export starts at token {held.start}, and {group.name!r} needs those from "
                    f"{first} on: give start={held.start} if its pages hold the tokens before that"
                )

    def _forms(self, layer: Layer, length: int, start: int) -> dict[str, Part]:
        """Of a layer's exported tensors, by part."""
        if isinstance(layer.spec, StateSpec):
            return {"state": layer.spec.exported_part(self._dtype)}
        assert isinstance(layer.spec, PagedSpec)
        count = layer.entries(length) - layer.entries(max(start, layer.spec.first_reached(length)))
        return {name: Part((count, *x.shape[1:]), x.dtype) for name, x in layer.standard.items()}

    def _places(self, length: int, portion: Portion, pages: Any, slot: Any) -> Iterator[_Place]:
        for group in self._groups.values():
            if not portion.has(group.paged):
                continue
            option = "pages" if group.paged else "slot"
            given = for_group(option, pages if group.paged else slot, group.name, self._groups)
            if given is None:
                raise HalError(f"cache group {group.name!r} needs {option}=")
            if group.paged:
                skipped, table = reached_pages(group, portion.start, length, given)
            else:
                given = require_int("slot", given, 0, group.count - 1)
            for layer in group.owners:
                place = _Place(layer, self._forms(layer, length, portion.start))
                if group.paged:
                    end = layer.entries(length) - layer.entries(skipped)
                    yield place._replace(pages=table, first=end - place.entries)
                else:
                    yield place._replace(slot=given)


def _key(layer: Layer, part: str) -> str:
    return f"{layer.name}/{part}"


def reached_pages(group: Group, start: int, length: int, pages: Any) -> tuple[int, Array]:
    """The pages from `start` on that the next token can reach, after the tokens before them."""
    size, first = group.virtual_page_size, max(start, group.first_reached(length))
    if first == length:
        return first, np.zeros(0, np.int64)
    pages, needed = on_host("pages", pages), -(-length // size)
    if len(pages) < needed:
        raise HalError(f"{length} tokens need {needed} pages, not {len(pages)}")
    table = as_ints("pages", pages[first // size : needed])
    check_units(group, table, distinct=True)
    return first - first % size, table


def _require_fits(key: str, state: Tensor, stored: torch.dtype) -> None:
    if state.dtype != stored and (state.isfinite() & ~state.to(stored).isfinite()).any():
        largest = float(state.nan_to_num(0, 0, 0).abs().max())
        raise HalError(f"{key!r} holds {largest:.3g}, which this layer's {stored} state cannot")
