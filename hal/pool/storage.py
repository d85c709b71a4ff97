"""The pool's tensors, the copies between them, and the order of the streams that use them.

Pages and slots are only bytes here, so a driver may lay them out as it likes. The host never waits.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hal.cache.groups import Group
from hal.cache.storage import allocate_bytes
from hal.errors import HalError
from hal.ops.base import Cache, Part
from hal.plugins.driver import Driver
from hal.pool.allocator import Chunks
from hal.pool.layout import Layout, Place
from hal.pool.store import Copier
from hal.utils.fields import Array

STAGED = 32 << 20  # bytes that a copy gathers at a time, or one unit if that is more
LARGE = 1 << 20  # bytes, from which a plane is copied unit by unit, with nothing gathered
WORDS = torch.int64, torch.int32, torch.int16, torch.uint8


class Storage(Copier):
    def __init__(self, layout: Layout, host: Chunks, driver: Driver) -> None:
        self._layout, self._driver, self._chunk = layout, driver, host.size
        self._slabs = _allocate_host(host, driver)
        self._slab_starts = np.cumsum([0, *host.slabs])  # in chunks
        buffer = allocate_bytes(layout.allocation, driver, "caches")
        with torch.inference_mode(False):
            self._buffer = buffer[-buffer.data_ptr() % layout.align :]
            self._planes = {group: list(self._cut_planes(group)) for group in layout.grids}
        self._marks: dict[torch.Stream, torch.Event] = {}  # the end of our work on each stream
        self._aside = None
        if host.count and driver.device.type == "cuda":
            self._aside = torch.Stream(driver.device)
            buffer.record_stream(self._aside)  # in case the pool is dropped during a copy
        self.mark(driver.stream())

    def caches(self) -> dict[str, Cache]:
        """What `Runtime.bind` takes."""
        with torch.inference_mode(False):
            return {
                layer.name: {
                    name: self._view(grid.places[layer.name, name], grid.count, part)
                    for name, part in layer.parts.items()
                }
                for group, grid in self._layout.grids.items()
                for layer in group.owners
            }

    def mark(self, stream: torch.Stream | None) -> None:
        """All later work of the pool will wait for what this stream has been given so far."""
        if stream is not None:
            self._marks[stream] = stream.record_event()

    def catch_up(self) -> torch.Stream | None:
        """Have the current stream wait for the marks on others, and return it."""
        stream = self._driver.stream()
        if stream is not None:
            for other, event in self._marks.items():
                if not other == stream:  # noqa: SIM201 (a stream is never != another type)
                    stream.wait_event(event)
        return stream

    def copy(self, group: Group, sources: Array, targets: Array) -> None:
        with self.in_order():
            pairs = None
            for plane in self._planes[group]:
                size = plane[0].nbytes
                if size >= LARGE or len(sources) == 1:
                    for source, target in zip(sources.tolist(), targets.tolist()):
                        plane[target].copy_(plane[source])
                    continue
                pairs = self._upload(np.stack([sources, targets])) if pairs is None else pairs
                for some in pairs.split(max(1, STAGED // size), dim=1):
                    plane.index_copy_(0, some[1], plane.index_select(0, some[0]))

    def offload(self, group: Group, units: Array, chunks: Array) -> None:
        with self.in_order(aside=True):
            for index, staged, some in self._batches(group, units, chunks):
                for plane, columns in () if index is None else self._columns(group, staged):
                    columns.copy_(plane[index].view(torch.uint8))
                for on_device, on_host in self._runs(staged, some):
                    on_host.copy_(on_device, non_blocking=True)

    def load(self, group: Group, units: Array, chunks: Array) -> None:
        with self.in_order(aside=True):
            for index, staged, some in self._batches(group, units, chunks):
                for on_device, on_host in self._runs(staged, some):
                    on_device.copy_(on_host, non_blocking=True)
                for plane, columns in () if index is None else self._columns(group, staged):
                    words = plane.new_empty(len(staged), plane.shape[1])
                    words.view(torch.uint8).copy_(columns)
                    plane[index] = words

    @contextmanager
    def in_order(self, aside: bool = False) -> Iterator[None]:
        """Work that follows all of the pool's so far, on the current stream or beside it."""
        with self._aside if aside and self._aside is not None else nullcontext():
            stream = self.catch_up()
            try:
                yield
            finally:
                self.mark(stream)

    def _batches(
        self, group: Group, units: Array, chunks: Array
    ) -> Iterator[tuple[Tensor | None, Tensor, Array]]:
        """Some units' numbers, bytes on the device to pass them through, and their chunks.

        A large unit in one piece needs no such bytes. It comes itself, without a number.
        """
        plane, *others = self._planes[group]
        if not others and plane[0].nbytes >= LARGE:
            for unit, some in zip(units.tolist(), chunks):
                yield None, plane[unit].view(torch.uint8), some
            return
        width = chunks.shape[1] * self._chunk
        step, numbers = max(1, STAGED // width), self._upload(units)
        for start in range(0, len(units), step):
            some = chunks[start : start + step]
            yield numbers[start : start + step], self._buffer.new_empty(len(some), width), some

    def _runs(self, staged: Tensor, chunks: Array) -> Iterator[tuple[Tensor, Tensor]]:
        """The bytes on the device and on the host, for each run of consecutive chunks."""
        chunks, size = chunks.ravel(), self._chunk
        slabs = np.searchsorted(self._slab_starts, chunks, "right") - 1
        breaks = np.flatnonzero((np.diff(chunks) != 1) | (np.diff(slabs) != 0)) + 1
        for first, last in pairwise([0, *breaks.tolist(), len(chunks)]):
            on_device = staged.view(-1)[first * size : last * size]
            at = int(chunks[first] - self._slab_starts[slabs[first]]) * size
            yield on_device, self._slabs[slabs[first]][at : at + len(on_device)]

    def _columns(self, group: Group, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for plane in self._planes[group]:
            size = plane[0].nbytes
            yield plane, staged[:, start : start + size]
            start += size

    def _cut_planes(self, group: Group) -> Iterator[Tensor]:
        """Tensors [units, words] that between them hold all of each unit."""
        grid = self._layout.grids[group]
        places = [Place(0, grid.stride)] if grid.stride else grid.places.values()
        for place in places:
            size = grid.extent or place.stride
            found = (place.offset, place.stride, size, self._buffer.data_ptr())
            word = next(w for w in WORDS if not any(n % w.itemsize for n in found))
            yield self._view(place, grid.count, Part((size // word.itemsize,), word))

    def _view(self, place: Place, count: int, part: Part) -> Tensor:
        """[count, *part.shape]"""
        end = place.offset + (count - 1) * place.stride + part.bytes
        flat = self._buffer[place.offset : end].view(part.dtype)
        within = torch.empty(part.shape, device="meta").stride()
        return flat.as_strided((count, *part.shape), (place.stride // part.dtype.itemsize, *within))

    def _upload(self, numbers: Array) -> Tensor:
        """torch reuses the pinned memory only after the copy."""
        found, device = torch.from_numpy(numbers.astype(np.int64)), self._driver.device
        return found if device.type == "cpu" else found.pin_memory().to(device, non_blocking=True)


def _allocate_host(host: Chunks, driver: Driver) -> list[Tensor]:
    pinned = driver.device.type != "cpu"
    try:
        with torch.inference_mode(False):
            return [
                torch.empty(count * host.size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
                for count in host.slabs
            ]
    except (RuntimeError, MemoryError) as error:
        raise HalError(f"the host cannot hold {host.memory} bytes: {error}") from None
