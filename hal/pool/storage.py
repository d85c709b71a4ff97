"""The pool's tensors, the copies between them, and the order of the streams that use them.

Pages and slots are only bytes here, so a driver may lay them out as it likes. The host never waits.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hal.cache.groups import Group
from hal.cache.storage import allocate_bytes
from hal.errors import HalError
from hal.ops.base import Cache, Part
from hal.plugins.driver import Driver
from hal.pool.allocator import Chunks
from hal.pool.layout import SCRATCHES, Layout, Place
from hal.pool.store import Copier
from hal.utils.fields import Array, largest

LARGE = 1 << 20  # bytes, from which a copy is worth a launch of its own
WORDS = torch.int64, torch.int32, torch.int16, torch.uint8

Run: TypeAlias = tuple[Tensor, Tensor]  # as many bytes on the device and on the host


class Storage(Copier):
    """All of the pool's work follows all of its earlier work, on whichever streams. The exception
    is a copy to the host, which is waited for only when the units that it reads are used again."""

    def __init__(self, layout: Layout, host: Chunks, driver: Driver) -> None:
        self._layout, self._driver, self._chunk = layout, driver, host.size
        buffer = allocate_bytes(layout.allocation, driver, "caches")
        scratch = allocate_bytes(layout.scratch, driver, "caches")
        self._slabs = _allocate_host(host, driver)
        self._slab_starts = np.cumsum([0, *host.slabs])  # in chunks
        with torch.inference_mode(False):
            self._buffer = buffer[-buffer.data_ptr() % layout.align :]
            self._planes = {group: list(self._cut_planes(group)) for group in layout.grids}
            # Units pass through these: inside the device, and on their way to or from the host.
            self._moving, self._gathered, self._staged = scratch.view(
                SCRATCHES, layout.scratch // SCRATCHES
            )
        self.failure: str | None = None  # why a copy was left unfinished

        self._marks: dict[torch.Stream, torch.Event] = {}  # what later work waits for
        self._aside = None  # the stream of the copies to and from the host
        if host.count and driver.device.type == "cuda":
            self._aside = torch.Stream(driver.device)
            buffer.record_stream(self._aside)  # in case the pool is dropped during a copy
            scratch.record_stream(self._aside)
        self._offloads: dict[int, torch.Event] = {}  # that nothing waits for yet, by their numbers
        self._numbers = itertools.count(1)
        self._last_read = {  # by unit, the number of the last offload of any of its bytes
            group: np.zeros(grid.count if host.count else 0, np.int64)
            for group, grid in layout.grids.items()
        }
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

    def claim(self, group: Group, units: Array) -> None:
        if self._offloads and self._aside is not None:
            last = largest(self._last_read[group].take(units))
            if last in self._offloads:
                self._marks[self._aside] = self._offloads[last]
                self._offloads = {n: event for n, event in self._offloads.items() if n > last}

    def copy(self, group: Group, sources: Array, targets: Array) -> None:
        with self._copying(), self.in_order():
            pairs = None
            for plane in self._planes[group]:
                size = plane[0].nbytes
                if len(sources) == 1 or size >= LARGE or size > len(self._moving):
                    for source, target in zip(sources.tolist(), targets.tolist()):
                        plane[target].copy_(plane[source])
                    continue
                pairs = self._upload(np.stack([sources, targets])) if pairs is None else pairs
                for some in pairs.split(len(self._moving) // size, dim=1):
                    words = _rows_like(plane, some.shape[1], self._moving)
                    plane.index_copy_(0, some[1], torch.index_select(plane, 0, some[0], out=words))

    def offload(self, group: Group, units: Array, chunks: Array) -> None:
        with self._copying(), self._aside or nullcontext():
            stream = self.catch_up()
            if self._goes_directly(group, chunks):
                for on_device, on_host in self._direct_runs(group, units, chunks):
                    on_host.copy_(on_device, non_blocking=True)
            else:
                for index, staged, some in self._batches(units, chunks):
                    for plane, words, columns in self._columns(group, staged):
                        torch.index_select(plane, 0, index, out=words)
                        columns.copy_(words.view(torch.uint8))
                    for on_device, on_host in self._runs(staged.view(-1), some.ravel()):
                        on_host.copy_(on_device, non_blocking=True)
            if self._aside is None:
                self.mark(stream)
            else:
                self._note_offload(group, units, self._aside.record_event())

    def load(self, group: Group, units: Array, chunks: Array) -> None:
        with self._copying(), self._aside or nullcontext(), self.in_order():
            self._offloads.clear()  # they come before this, which all will wait for
            if self._goes_directly(group, chunks):
                for on_device, on_host in self._direct_runs(group, units, chunks):
                    on_device.copy_(on_host, non_blocking=True)
                return
            for index, staged, some in self._batches(units, chunks):
                for on_device, on_host in self._runs(staged.view(-1), some.ravel()):
                    on_device.copy_(on_host, non_blocking=True)
                for plane, words, columns in self._columns(group, staged):
                    words.view(torch.uint8).copy_(columns)
                    plane.index_copy_(0, index, words)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """For work on the current stream."""
        stream = self.catch_up()
        try:
            yield
        finally:
            self.mark(stream)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # the books already say that the bytes have arrived
            self.failure = type(error).__name__
            raise

    def _note_offload(self, group: Group, units: Array, done: torch.Event) -> None:
        number = next(self._numbers)
        self._offloads[number] = done
        for other, last_read in self._last_read.items():
            last_read[self._layout.overlapping(group, units, other)] = number

    def _goes_directly(self, group: Group, chunks: Array) -> bool:
        """Unit by unit, and not in batches through the scratch."""
        size: int = chunks.shape[1] * self._chunk
        return size >= LARGE * len(self._planes[group]) or size > len(self._staged)

    def _direct_runs(self, group: Group, units: Array, chunks: Array) -> Iterator[Run]:
        for unit, own in zip(units.tolist(), chunks):
            start = 0
            for plane in self._planes[group]:
                first, skipped = divmod(start, self._chunk)
                start += plane[unit].nbytes
                needed = own[first : -(-start // self._chunk)]
                yield from self._runs(plane[unit].view(torch.uint8), needed, skipped)

    def _batches(self, units: Array, chunks: Array) -> Iterator[tuple[Tensor, Tensor, Array]]:
        """Some units' numbers on the device, scratch with a row for each, and their chunks."""
        width = chunks.shape[1] * self._chunk
        step, numbers = len(self._staged) // width, self._upload(units)
        for start in range(0, len(units), step):
            some = chunks[start : start + step]
            staged = self._staged[: len(some) * width].view(len(some), width)
            yield numbers[start : start + step], staged, some

    def _columns(self, group: Group, staged: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each plane, scratch for a batch's rows of it, and the same bytes' place in `staged`."""
        start = 0
        for plane in self._planes[group]:
            end = start + plane[0].nbytes
            yield plane, _rows_like(plane, len(staged), self._gathered), staged[:, start:end]
            start = end

    def _runs(self, flat: Tensor, chunks: Array, skipped: int = 0) -> Iterator[Run]:
        """Pairs bytes of the device with these chunks, from `skipped` bytes into the first."""
        size, slabs = self._chunk, np.searchsorted(self._slab_starts, chunks, "right") - 1
        breaks = np.flatnonzero((np.diff(chunks) != 1) | (np.diff(slabs) != 0)) + 1
        for first, last in itertools.pairwise([0, *breaks.tolist(), len(chunks)]):
            on_device = flat[max(0, first * size - skipped) : last * size - skipped]
            at = int(chunks[first] - self._slab_starts[slabs[first]]) * size
            at += 0 if first else skipped
            yield on_device, self._slabs[slabs[first]][at : at + len(on_device)]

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


def _rows_like(plane: Tensor, count: int, scratch: Tensor) -> Tensor:
    return scratch[: count * plane[0].nbytes].view(plane.dtype).view(count, -1)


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
