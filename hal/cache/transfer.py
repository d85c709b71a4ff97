"""A sequence's caches in one form for every driver and page size; docs/transfer.md has it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal.cache import envelope, history
from hal.cache.copies import check_units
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
    """Where a layer's share of a sequence lies: in a slot, or in pages from a first token on."""

    layer: Layer
    forms: dict[str, Part]  # of its exported tensors, by part
    slot: int = 0
    pages: Array = np.zeros(0, np.int64)
    first: int = 0

    def key(self, part: str) -> str:
        return f"{self.layer.name}/{part}"

    def read(self, length: int) -> Cache:
        layer = self.layer
        if isinstance(layer.spec, StateSpec):
            history.verify(layer, [self.slot], [(length, 0, 0)])
            slot = layer.access.read_slot(layer.cache, self.slot)
            return {"state": layer.spec.export_state(slot, length)}
        count = next(iter(self.forms.values())).shape[0]
        return layer.access.read_tokens(layer.cache, self.pages, self.first, count)

    def write(self, length: int, values: Cache) -> None:
        layer, cache = self.layer, self.layer.cache
        if not isinstance(layer.spec, StateSpec):
            layer.access.write_tokens(cache, self.pages, self.first, values)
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

    def export(self, length: int, pages: Any, slot: Any, identity: str | None) -> dict[str, Tensor]:
        length = require_int("length", length, 0, self._context)
        data = {"length": torch.tensor(length), "model": self._signature.tensor()}
        known = self._scales.known()
        for key, part in self._scale_keys.items():
            if part in known:
                data[key] = torch.tensor(known[part], dtype=torch.float32)
        for place in self._places(length, pages, slot):
            data |= {place.key(part): values for part, values in place.read(length).items()}
        # Indexing keeps the axis order of an engine's own tensors, and safetensors takes one order.
        return envelope.sealed({key: x.contiguous() for key, x in data.items()}, identity)

    def restore(
        self, data: Mapping[str, Tensor], pages: Any, slot: Any, identity: str | None
    ) -> None:
        if not isinstance(data, Mapping):
            raise HalError(f"data must be a dict from export_sequence, not {data!r:.80}")
        header = envelope.header_keys(data)
        self._signature.check(envelope.tensor(data, "model"))
        length = require_int("length", envelope.number(data, "length"), 0, self._context)
        places = list(self._places(length, pages, slot))
        forms = {place.key(part): form for place in places for part, form in place.forms.items()}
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
        self._scales.adopt({part: float(data[key]) for key, part in scales.items()})

        for place in places:
            values = {part: data[place.key(part)].detach().to(self._device) for part in place.forms}
            place.write(length, values)

    def _places(self, length: int, pages: Any, slot: Any) -> Iterator[_Place]:
        for group in self._groups.values():
            option = "pages" if group.paged else "slot"
            given = for_group(option, pages if group.paged else slot, group.name, self._groups)
            if given is None:
                raise HalError(f"cache group {group.name!r} needs {option}=")
            if group.paged:
                skipped, table = _reached_pages(group, length, given)
            else:
                given = require_int("slot", given, 0, group.count - 1)
            for layer in group.owners:
                if isinstance(layer.spec, StateSpec):
                    yield _Place(layer, {"state": layer.spec.exported_part(self._dtype)}, given)
                elif isinstance(layer.spec, PagedSpec):
                    first = layer.spec.first_reached(length)
                    forms = {
                        name: Part((length - first, *part.shape[1:]), part.dtype)
                        for name, part in layer.standard.items()
                    }
                    yield _Place(layer, forms, pages=table, first=first - skipped)


def _reached_pages(group: Group, length: int, pages: Any) -> tuple[int, Array]:
    """The pages that the group's next token can reach, after the count of tokens before them."""
    size, first = group.page_size, group.first_reached(length)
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
