"""A sequence's caches in one form for every driver and page size; docs/transfer.md has it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal.cache import envelope, history
from hal.cache.copies import check_units
from hal.cache.groups import Group, Layer, window_of
from hal.cache.scales import Scales, quantised_parts
from hal.cache.signature import Signature
from hal.errors import HalError, require_int
from hal.ops.base import Part, StateSpec
from hal.ops.ring import RingSpec
from hal.ops.span import SPAN, span_after
from hal.utils.fields import as_ints, for_group, on_host
from hal.utils.tensors import as_bits, to_device


class _Place(NamedTuple):
    """Where one exported tensor lives: in a slot, or at some (page, offset) pairs of a part."""

    key: str
    form: Part
    layer: Layer
    slot: int = 0
    part: str = ""
    cells: tuple[Tensor, ...] = ()

    def slot_parts(self) -> dict[str, Tensor]:
        return {name: part[self.slot] for name, part in self.layer.cache.items()}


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
            spec, cache = place.layer.spec, place.layer.cache
            if isinstance(spec, StateSpec):
                history.verify(place.layer, [place.slot], [(length, 0, 0)])
                data[place.key] = spec.export_state(place.slot_parts(), length)
            else:
                data[place.key] = as_bits(cache[place.part])[place.cells].view(place.form.dtype)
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
        if extra := set(data) - {*header, *self._scale_keys, *(place.key for place in places)}:
            names = sorted(extra, key=str)
            raise HalError(f"the sequence holds {names!r:.200}, which no layer here has")
        scales = {key: self._scale_keys[key] for key in data if key in self._scale_keys}
        forms = {place.key: place.form for place in places}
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
                _require_fits(place.key, data[place.key], place.layer.parts["state"].dtype)
        self._scales.adopt({part: float(data[key]) for key, part in scales.items()})

        for place in places:
            spec, cache = place.layer.spec, place.layer.cache
            values = data[place.key].detach().to(self._device)
            if isinstance(spec, StateSpec):
                spec.import_state(place.slot_parts(), length, values)
                if SPAN in cache:
                    cache[SPAN][place.slot] = torch.tensor(span_after(length, 0)).int().item()
                elif self._device.type == "cpu":
                    history.remember(place.layer, [place.slot], [(length, 0)])
            else:
                as_bits(cache[place.part])[place.cells] = as_bits(values)

    def _places(self, length: int, pages: Any, slot: Any) -> Iterator[_Place]:
        for group in self._groups.values():
            option = "pages" if group.paged else "slot"
            given = for_group(option, pages if group.paged else slot, group.name, self._groups)
            if given is None:
                raise HalError(f"cache group {group.name!r} needs {option}=")
            if group.paged:
                cells = self._cells(group, length, given)
            else:
                given = require_int("slot", given, 0, group.count - 1)
            for layer in group.owners:
                if isinstance(layer.spec, StateSpec):
                    form = layer.spec.exported_part(self._dtype)
                    yield _Place(f"{layer.name}/state", form, layer, given)
                    continue
                count = length - _first_kept(length, window_of(layer.spec))
                own = tuple(x[len(x) - count :] for x in cells)
                for name, part in layer.parts.items():
                    form = Part((count, *part.shape[1:]), part.dtype)
                    yield _Place(f"{layer.name}/{name}", form, layer, part=name, cells=own)

    def _cells(self, group: Group, length: int, pages: Any) -> tuple[Tensor, ...]:
        """Page and offset of each position that the group's next token can reach."""
        page, offset = np.divmod(
            np.arange(_first_kept(length, group.window), length), group.page_size
        )
        if len(page):
            pages = on_host("pages", pages)
            if len(pages) <= page[-1]:
                raise HalError(f"{length} tokens need {page[-1] + 1} pages, not {len(pages)}")
            table = as_ints("pages", pages[page[0] : page[-1] + 1])
            check_units(group, table, distinct=True)
            page = table[page - page[0]]
        return to_device(page, self._device), to_device(offset, self._device)


def _first_kept(length: int, window: int | None) -> int:
    return 0 if window is None else max(0, length - window + 1)


def _require_fits(key: str, state: Tensor, stored: torch.dtype) -> None:
    if state.dtype != stored and (state.isfinite() & ~state.to(stored).isfinite()).any():
        largest = float(state.nan_to_num(0, 0, 0).abs().max())
        raise HalError(f"{key!r} holds {largest:.3g}, which this layer's {stored} state cannot")
