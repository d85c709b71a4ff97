"""A sequence's caches in one form for every driver and page size; docs/transfer.md has it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hal import checking
from hal.cache.groups import Group, Layer, window_of
from hal.cache.signature import Signature
from hal.errors import HalError, require_int
from hal.fields import Array, as_ints, first_repeat, for_group, on_host, require_range
from hal.ops.base import Part, StateSpec
from hal.tensors import as_bits, to_device

FORMAT = 1
_HEADER = ("format", "length", "model")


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
        self, groups: Mapping[str, Group], context: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._groups, self._context, self._dtype, self._device = groups, context, dtype, device
        self._signature = Signature(groups, dtype)

    def export(self, length: int, pages: Any, slot: Any) -> dict[str, Tensor]:
        length = require_int("length", length, 0, self._context)
        data = {"format": torch.tensor(FORMAT), "length": torch.tensor(length)}
        data["model"] = self._signature.tensor()
        for place in self._places(length, pages, slot):
            spec, cache = place.layer.spec, place.layer.cache
            if isinstance(spec, StateSpec):
                checking.verify(place.layer.name, cache, [place.slot], [length], [length])
                data[place.key] = spec._export(place.slot_parts(), length)
            else:
                data[place.key] = as_bits(cache[place.part])[place.cells].view(place.form.dtype)
        # Indexing keeps the axis order of an engine's own tensors, and safetensors takes one order.
        return {key: tensor.contiguous() for key, tensor in data.items()}

    def restore(self, data: Mapping[str, Tensor], pages: Any, slot: Any) -> None:
        if not isinstance(data, Mapping):
            raise HalError(f"data must be a dict from export_sequence, not {data!r:.80}")
        if (version := _number(data, "format")) != FORMAT:
            raise HalError(f"the sequence has format {version}, and this hal reads {FORMAT}")
        self._signature.check(_tensor(data, "model"))
        length = require_int("length", _number(data, "length"), 0, self._context)
        places = list(self._places(length, pages, slot))
        if extra := set(data) - {*_HEADER, *(place.key for place in places)}:
            names = sorted(extra, key=str)
            raise HalError(f"the sequence holds {names!r:.200}, which no layer here has")
        for key, form, *_ in places:
            found = _tensor(data, key)
            if (found.shape, found.dtype) != (form.shape, form.dtype):
                raise HalError(
                    f"{key!r} is {found.dtype} {list(found.shape)}, and must be "
                    f"{form.dtype} {list(form.shape)}"
                )
        for place in places:
            spec, cache = place.layer.spec, place.layer.cache
            values = data[place.key].detach().to(self._device)
            if isinstance(spec, StateSpec):
                spec._import(place.slot_parts(), length, values)
                checking.record(cache, [place.slot], [length], [length])
            else:
                as_bits(cache[place.part])[place.cells] = as_bits(values)

    def copy_pages(self, pairs: Any) -> None:
        moves = []
        for group in self._groups.values():
            given = for_group("pairs", pairs, group.name, self._groups)
            if not group.paged or given is None:
                continue
            found = as_ints("pairs", given, axes=2)
            if len(found) and found.shape[1] != 2:
                raise HalError(f"a pair is (source, target), not {found[0].tolist()}")
            found = found.reshape(-1, 2)
            _check_pages(group, found[:, 0], distinct=False)
            _check_pages(group, found[:, 1], distinct=True)
            moves.append((group, to_device(found.T, self._device)))
        for group, (sources, targets) in moves:
            for layer in group.owners:
                for part in map(as_bits, layer.cache.values()):
                    part[targets] = part[sources]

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
                    form = layer.spec._exported(self._dtype)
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
            _check_pages(group, table, distinct=True)
            page = table[page - page[0]]
        return to_device(page, self._device), to_device(offset, self._device)


def _first_kept(length: int, window: int | None) -> int:
    return 0 if window is None else max(0, length - window + 1)


def _check_pages(group: Group, pages: Array, distinct: bool) -> None:
    require_range("a page", pages, group.count - 1, f"{group.name!r} has {group.count}", None)
    if distinct and len(twice := first_repeat(pages)):
        raise HalError(f"page {pages[twice[0]]} of {group.name!r} is named twice")


def _tensor(data: Mapping[str, Tensor], key: str) -> Tensor:
    value = data.get(key)
    if not isinstance(value, Tensor):
        raise HalError(f"the sequence lacks the tensor {key!r}")
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        raise HalError(f"{key!r} must be a dense tensor that holds its values")
    return value


def _number(data: Mapping[str, Tensor], key: str) -> int:
    value = _tensor(data, key)
    if value.numel() != 1 or value.is_floating_point() or value.is_complex():
        raise HalError(f"the sequence lacks the integer tensor {key!r}")
    return int(value)
