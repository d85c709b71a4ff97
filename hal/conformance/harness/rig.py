"""Runs steps as an engine would, and holds each to one pass and to the memory it owns."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

import hal
from hal.cache import groups
from hal.cache.envelope import sealed

from .allocators import Allocator, Layouts, guard_caches, guarded_workspace
from .catalogue import LIMITS
from .compare import assert_close
from .layers import Arguments, Layer, Result, Tokens
from .memory import MemoryImage, PoisonedAllocations, Sentinels, poison
from .sequences import FreeList, Row, Sequence, by_group, describe
from .work import Work

Edit: TypeAlias = Callable[[Row, dict[str, Tokens]], None]


def _of_group(value: Any, group: str) -> Any:
    return value[group] if isinstance(value, dict) else value


def _moved(arguments: Arguments, *target: Any) -> Arguments:
    return {
        name: value.to(*target) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def _keys_and_values(tokens: Arguments) -> Arguments:
    return {name: tensor for name, tensor in tokens.items() if name in ("k", "v")}


class Rig:
    """A runtime whose free memory holds NaN, as do sentinels around its buffers.

    Other keywords go to `driver.open`. With `allocate` the engine owns the caches: it is called
    with {layer: (count, parts)} and returns what to bind. References are computed on `home`.
    """

    def __init__(
        self,
        driver: hal.Driver,
        dtype: torch.dtype,
        layers: Mapping[str, Layer],
        *,
        limits: hal.Limits = LIMITS,
        allocate: Allocator | None = None,
        home: str | torch.device = "cpu",
        **open: Any,
    ) -> None:
        self.driver, self.dtype, self.layers, self.limits = driver, dtype, layers, limits
        self.device, self.home = torch.device(driver.device), home
        self.shared = open.get("shared", {})
        sizes = {"num_pages": open.pop("num_pages", 48), "num_slots": open.pop("num_slots", 16)}
        specs = {name: layer.spec for name, layer in layers.items()}
        self._lasting, self._passing = Sentinels(), Sentinels()  # the latter until the next check
        open.setdefault("workspace", guarded_workspace(self._lasting, driver))
        self.runtime = driver.open(
            specs, limits, dtype=dtype, **open, **({} if allocate else sizes)
        )
        self.pools = self._pools(open.get("cache_groups"), **sizes)
        if allocate:
            self.runtime.bind(allocate(self.layouts()))
        elif "align" not in open:
            guard_caches(self.runtime, self.shared, self._lasting)
        self.fill_caches(poison)
        self._seeds = itertools.count()
        self.restate: Callable[[hal.Batch], hal.Batch] = lambda batch: batch  # in another form
        self.on_step: Callable[[tuple[Row, ...], int], None] = lambda rows, spare: None
        self.parameters: dict[str, Arguments] = {}
        self.home_parameters: dict[str, Arguments] = {}
        self.draw_parameters(dtype)

    def _pools(
        self, given: Mapping[str, list[str]] | None, num_pages: Any, num_slots: Any
    ) -> dict[str, FreeList]:
        regrouped = {name: group for group, names in (given or {}).items() for name in names}
        members: dict[str, list[str]] = {}
        for name, layer in self.layers.items():
            if layer.group:
                members.setdefault(regrouped.get(name, layer.group), []).append(name)
        pools = {}
        for group, names in members.items():
            paged = self.layers[names[0]].group != "state"
            pools[group] = FreeList(
                names,
                size=_of_group(num_pages if paged else num_slots, group),
                page_size=_of_group(self.runtime.page_size, group) if paged else None,
                masks=[self.layers[name].first_seen for name in names],
            )
        return pools

    def layouts(self) -> Layouts:
        return {
            name: (
                pool.size,
                self.driver.layout(self.layers[name].spec, self.limits, self.dtype, pool.page_size),
            )
            for pool in self.pools.values()
            for name in pool.layers
        }

    def fill_caches(self, fill: Callable[[Tensor], object]) -> None:
        for parts in self.runtime.caches.values():
            for tensor in parts.values():
                fill(tensor)

    def read_page(self, name: str, page: int) -> dict[str, Tensor]:
        """A page's tokens in the standard parts, whatever the driver's layout."""
        layer, size = self._paged(name)
        entries = size // layer.tokens_per_entry
        return dict(layer.access.read_tokens(layer.cache, np.array([page]), 0, entries))

    def edit_token(
        self, name: str, page: int, offset: int, edit: Callable[[dict[str, Tensor]], object]
    ) -> None:
        """Let `edit` change one stored token in place, by standard part."""
        layer, pages = self._paged(name)[0], np.array([page])
        token = dict(layer.access.read_tokens(layer.cache, pages, offset, 1))
        edit(token)
        layer.access.write_tokens(layer.cache, pages, offset, token)

    def _paged(self, name: str) -> tuple[groups.Layer, int]:
        """The runtime's record of a layer, and its page size."""
        every = self.runtime.groups.values()
        return next((x, group.page_size) for group in every for x in group.layers if x.name == name)

    def set_parameters(self, name: str, **values: Any) -> None:
        self.home_parameters.setdefault(name, {}).update(_moved(values, self.home))
        self.parameters.setdefault(name, {}).update(self._guarded(values, self._lasting))

    def _guarded(self, arguments: Arguments, sentinels: Sentinels) -> Arguments:
        return {
            key: sentinels.around(x.to(self.device), key) if isinstance(x, Tensor) else x
            for key, x in arguments.items()
        }

    def draw_parameters(self, dtype: torch.dtype) -> None:
        """Give every layer its parameters, the same in every rig, in this type."""
        for name, layer in self.layers.items():
            drawn = layer.parameters(torch.Generator().manual_seed(999))
            self.set_parameters(name, **_moved(drawn, dtype))
        self.parameter_dtype = dtype

    def sequence(
        self,
        length: int = 0,
        *,
        drafts: int = 0,
        seed: int | None = None,
        places: dict[str, list[int]] | None = None,
    ) -> Sequence:
        """A new sequence, prefilled to `length`. Equal seeds and cuts give equal inputs."""
        sequence = Sequence(next(self._seeds) if seed is None else seed, self.pools)
        sequence.places = places or sequence.places
        self._reserve(sequence, 0)
        if length:
            self.run(Row(sequence, length, drafts))
        return sequence

    def _reserve(self, sequence: Sequence, length: int) -> None:
        for group, pool in self.pools.items():
            pool.grow(sequence.places[group], length)

    def _draw(self, row: Row) -> dict[str, Tokens]:
        tokens = {}
        for name, layer in self.layers.items():
            drawn = layer.tokens_after(row.sequence.generator, row.sequence.length, row.new)
            for argument, tensor in drawn.items():
                dtype = self.parameter_dtype if argument in layer.any_float else self.dtype
                drawn[argument] = tensor.to(dtype) if tensor.is_floating_point() else tensor
            tokens[name] = _moved(drawn, self.home)
        for reader, writer in self.shared.items():
            tokens[reader].update(_keys_and_values(tokens[writer]))
        return tokens

    def prepare(self, *rows: Row, spare: int = 0, edit: Edit | None = None) -> Work:
        """Draw the rows' tokens, followed by `spare` tokens of NaN. `edit` may alter a row's."""
        self.on_step(rows, spare)
        pieces = []
        owned: dict[str, list[int]] = {name: [] for name in self.layers}
        for row in (row for row in rows if row.new):
            sequence, past = row.sequence, row.sequence.length
            pieces.append(self._draw(row))
            if edit:
                edit(row, pieces[-1])
            sequence.extend(pieces[-1], row.new, row.drafts)
            self._reserve(sequence, sequence.length)
            for group, pool in self.pools.items():
                places = pool.written(sequence.places[group], past, sequence.length)
                saved = [] if pool.page_size else row.snapshots.values()
                for name in pool.layers:
                    owned[name] += [*places, *(target.places[group][0] for target in saved)]
        pieces.append(self._draw(Row(Sequence(0, ()), spare)))
        inputs = {
            name: {
                argument: torch.cat([*(x[name][argument] for x in pieces[:-1]), poison(tail)])
                for argument, tail in tails.items()
            }
            for name, tails in pieces[-1].items()
        }
        inputs = {name: self._guarded(tokens, self._passing) for name, tokens in inputs.items()}
        histories = [row.sequence.history for row in rows]
        batch = self.restate(describe(rows, self.pools))
        return Work(rows, batch, inputs, histories, MemoryImage(self.runtime.caches), owned)

    def output_shape(self, name: str, tokens: int) -> tuple[int, ...]:
        layer = self.layers[name]
        history = _moved(layer.tokens(torch.Generator(), 1), self.home)
        return (tokens, *layer.expected(history, self.home_parameters[name], 1)[0].shape[1:])

    def output_dtype(self, name: str) -> torch.dtype:
        return self.layers[name].spec.output_dtype or self.dtype

    def call(
        self, step: hal.Step, name: str, inputs: Arguments, lse: bool = True, **overrides: Any
    ) -> Result:
        """(output, LSE or None) of one layer."""
        cached = dict.fromkeys(_keys_and_values(inputs)) if name in self.shared else {}
        arguments = inputs | self.parameters[name] | cached | overrides
        with PoisonedAllocations(self._passing, self.driver):
            return self.layers[name].call(step, name, arguments, lse)

    def forward(
        self, step: hal.Step, inputs: Mapping[str, Tokens], lse: bool = True
    ) -> dict[str, Result]:
        return {name: self.call(step, name, inputs[name], lse) for name in self.layers}

    def plan(self, batch: hal.Batch, **options: Any) -> hal.Step:
        poison(self.runtime.workspace)
        return self.runtime.plan(batch, **options)

    def run(
        self, *rows: Row, spare: int = 0, edit: Edit | None = None, lse: bool = True, **plan: Any
    ) -> list[dict[str, Any]]:
        """Run and check one step. Returns each row's {layer: (output, LSE)}."""
        work = self.prepare(*rows, spare=spare, edit=edit)
        originals = MemoryImage({n: work.inputs[n] | self.parameters[n] for n in self.layers})
        outputs = self.forward(self.plan(work.batch, **plan), work.inputs, lse)
        assert not originals.changes(), f"the call changed its inputs {[*originals.changes()]}"
        return self.verify(work, outputs)

    def verify(self, work: Work, outputs: Mapping[str, Result]) -> list[dict[str, Any]]:
        """Check a step that has run, and close the books on it."""
        self.check_outputs(work, outputs)
        self._lasting.check(self._passing)
        self._passing = Sentinels()
        stray = work.image.changes(work.owned)
        assert not stray, f"changed memory that no row owns: {stray}"
        for row in (row for row in work.rows if row.new):
            row.sequence.source = None
            for position, target in row.snapshots.items():
                self._branch(row.sequence, target, position)
        return work.by_row(outputs)

    def check_outputs(self, work: Work, outputs: Mapping[str, Result]) -> None:
        for name, (out, lse) in outputs.items():
            assert out.dtype == self.output_dtype(name), f"{name}: the output is {out.dtype}"
            lse = None if lse is None else lse.to(self.home)
            work.check(name, self.layers[name], self.home_parameters[name], out.to(self.home), lse)

    def _branch(self, parent: Sequence, child: Sequence, length: int) -> None:
        """Give `child` the first tokens of `parent`: share the settled pages, copy the rest."""
        child.become(parent, length)
        pairs = {}
        for group, pool in self.pools.items():
            if pool.page_size:
                kept = min(length, parent.settled) // pool.page_size
                child.places[group] = parent.places[group][:kept]
                pool.grow(child.places[group], length)
                both = zip(parent.places[group], child.places[group])
                pairs[group] = list(both)[kept:]
        if any(pairs.values()):
            self.runtime.copy_pages(by_group(pairs))

    def fork(self, parent: Sequence, back: int = 0) -> Sequence:
        """A sequence whose first step reads the slots of `parent`, `back` tokens from its end."""
        child = self.sequence()
        self._branch(parent, child, parent.length - back)
        child.source = parent
        return child

    def clone(self, parent: Sequence) -> Sequence:
        """A sequence whose slots are byte copies of those of `parent`, drafts included."""
        child = self.sequence()
        self._branch(parent, child, parent.length)
        child.settled = parent.settled
        for group, pool in self.pools.items():
            for name in [] if pool.page_size else pool.layers:
                for tensor in self.runtime.caches[name].values():
                    tensor[child.places[group][0]] = tensor[parent.places[group][0]]
        return child

    def _address(self, sequence: Sequence, length: int) -> dict[str, Any]:
        pages, slots = {}, {}
        for group, pool in self.pools.items():
            if pool.page_size:
                pages[group] = pool.table(sequence.places[group], length, length)
            else:
                slots[group] = sequence.places[group][0]
        return {"pages": by_group(pages), "slot": by_group(slots)}

    def export(self, sequence: Sequence, back: int = 0) -> dict[str, Tensor]:
        """Export a sequence, and check the data and that nothing changed."""
        length, image = sequence.length - back, MemoryImage(self.runtime.caches)
        data = self.runtime.export_sequence(length, **self._address(sequence, length))
        assert not image.changes(), f"an export changed {image.changes()}"
        assert data["length"] == length
        for name, history in sequence.prefix(length).items():
            if name in self.shared:
                continue
            layer = self.layers[name]
            parts = layer.exported(history, self.home_parameters[name])
            got = layer.unpacked({part: data[f"{name}/{part}"] for part in parts}, self.dtype)
            for part, want in layer.unpacked(parts, self.dtype).items():
                what = f"export {name}/{part}"
                assert_close(got[part].float(), want, layer.precision(self.dtype), what)
        return data

    def receive(self, data: Mapping[str, Tensor], original: Sequence) -> Sequence:
        """Import an export of `original`, which may belong to another rig, as a new sequence."""
        sequence, image = self.sequence(), MemoryImage(self.runtime.caches)
        sequence.become(original, int(data["length"]))
        self._reserve(sequence, sequence.length)
        self.runtime.import_sequence(data, **self._address(sequence, sequence.length))
        owned = {
            name: sequence.places[group]
            for group, pool in self.pools.items()
            for name in pool.layers
        }
        assert not image.changes(owned), f"an import changed {image.changes(owned)}"
        return sequence

    def imagine(self, length: int) -> Sequence:
        """A sequence of `length` tokens that is imported from the references, and never run."""
        original = Sequence(next(self._seeds), ())
        original.extend(self._draw(Row(original, length)), length, drafts=0)
        blank = self.runtime.export_sequence(0, pages=[], slot=0)
        data = blank | {"length": torch.tensor(length)}
        for name, layer in self.layers.items():
            for part, value in layer.exported(
                original.history[name], self.home_parameters[name]
            ).items():
                data[f"{name}/{part}"] = value.to(blank[f"{name}/{part}"].dtype)
        return self.receive(sealed(data), original)
