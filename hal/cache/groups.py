"""Layers, and the cache groups that give them one page table or one set of slots."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from hal.cache.access import Access, StandardAccess
from hal.errors import HalError, require_int, require_multiple
from hal.limits import Limits
from hal.ops.attention import Attention
from hal.ops.base import Cache, Part, Spec, StateSpec, check_spec
from hal.ops.compressor import Compressor
from hal.ops.paged import PagedSpec
from hal.ops.shard import Shard, shard_of
from hal.ops.span import SPAN
from hal.ops.sparse import SparseAttention
from hal.plugins.driver import Driver
from hal.utils.fields import ByGroup, for_group


@dataclass(eq=False)
class Group:
    name: str
    paged: bool
    page_size: int = 1
    layers: list["Layer"] = field(default_factory=list)
    count: int = 0  # pages or slots
    window: int | None = None  # the widest of its layers
    chunk: int | None = None  # if all its layers attend in chunks of that size; then also `window`
    bare: str | None = None  # a layer that is bound without its ring, so cannot take drafts
    shard: Shard | None = None  # of all its layers
    # The tokens that an entry of a page table covers: `page_size` on each of a shard's ranks.
    virtual_page_size: int = 1

    @property
    def unit(self) -> str:
        return "page" if self.paged else "slot"

    @property
    def owners(self) -> list["Layer"]:
        return [layer for layer in self.layers if layer.owner is None]

    def first_reached(self, past: Any) -> Any:
        """The first position that a sequence of `past` tokens can still read. Takes arrays too."""
        if self.window is None:
            return past * 0
        if self.chunk is not None:
            return past - past % self.chunk
        behind = past - self.window + 1
        return behind * (behind > 0)

    def held_by_a_sequence(self, context: int, drafts: int) -> int:
        """The most pages or slots that one holds while it decodes."""
        if not self.paged:
            return 1
        pages = -(-context // self.virtual_page_size)
        if self.window is None:
            return pages
        # A step reaches window + drafts tokens, of which the first may end a page.
        return min(pages, 1 - (1 - self.window - drafts) // self.virtual_page_size)


@dataclass(eq=False)
class Layer:
    name: str
    spec: Spec
    group: Group | None = None
    owner: "Layer | None" = None  # whose cache it reads
    parts: dict[str, Part] = field(default_factory=dict)  # as the driver lays them out
    standard: dict[str, Part] = field(default_factory=dict)  # as the spec does
    cache: Cache = field(default_factory=dict)
    access: Access = field(default_factory=StandardAccess)
    # If it is bound without its span: by slot, the span and a fingerprint of what hal left there.
    left: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def tokens_per_entry(self) -> int:
        return self.spec.tokens_per_entry if isinstance(self.spec, PagedSpec) else 1

    def entries(self, tokens: int) -> int:
        """How many entries it stores for a sequence's first `tokens`."""
        shard = shard_of(self.spec)
        return int(shard.held(tokens)) if shard else tokens // self.tokens_per_entry

    @property
    def bare(self) -> bool:
        return bool(self.cache) and self.is_bare(self.cache)

    def is_bare(self, cache: Cache) -> bool:
        """Whether these parts, which `bind` accepts, are a standard `state` without its ring."""
        return not set(self.parts) - {SPAN} <= set(cache)


def arrange(
    specs: Mapping[str, Spec],
    *,
    driver: Driver,
    limits: Limits,
    dtype: torch.dtype,
    shared: Mapping[str, str],
    regrouped: Mapping[str, Sequence[str]],
    page_size: ByGroup[int] | None,
) -> tuple[dict[str, Layer], dict[str, Group]]:
    if not isinstance(specs, Mapping) or not specs:
        raise HalError(f"layers must be a dict from names to specs, not {specs!r:.80}")
    for option, given in ("shared", shared), ("cache_groups", regrouped):
        if not isinstance(given, Mapping):
            raise HalError(f"{option} must be a dict, not {given!r:.80}")
    for name, spec in specs.items():
        check_spec(spec, name)
    layers = {name: Layer(name, spec) for name, spec in specs.items()}
    for reader, owner in shared.items():
        _share(find_layer(layers, reader), find_layer(layers, owner), shared)
    named = _named_groups(layers, regrouped)

    groups: dict[str, Group] = {}
    for layer in layers.values():
        if not isinstance(layer.spec, PagedSpec | StateSpec):
            continue
        home = layer.owner or layer
        name = named.get(home.name, _default_group(home.spec))
        if named.get(layer.name, name) != name:
            raise HalError(f"layer {layer.name!r} shares a cache, so must be in its group {name!r}")
        paged = isinstance(layer.spec, PagedSpec)
        layer.group = groups.setdefault(name, Group(name, paged))
        if layer.group.paged != paged:
            raise HalError(f"cache group {name!r} mixes pages and slots, at layer {layer.name!r}")
        layer.group.layers.append(layer)

    for group in groups.values():
        size = for_group("page_size", page_size, group.name, groups)
        size = None if size is None else require_int("page_size", size)
        if group.paged:
            group.page_size = size or math.lcm(
                _default_page_size(driver, group.layers[0].spec, limits, dtype),
                *(layer.tokens_per_entry for layer in group.layers),
            )
            windows = [window_of(layer.spec) for layer in group.layers]
            group.window = None if None in windows else max(w for w in windows if w)
            chunks = {_chunk_of(layer.spec) for layer in group.layers}
            group.chunk = chunks.pop() if len(chunks) == 1 else None
            _set_shard(group)
        for layer in group.layers:
            layer.parts = dict(driver.layout(layer.spec, limits, dtype, group.page_size))
            layer.standard = Driver.layout(driver, layer.spec, limits, dtype, group.page_size)
            if not group.paged:
                _require_span(layer, driver)
    for layer in layers.values():
        if layer.owner and (layer.parts, layer.standard) != (
            layer.owner.parts,
            layer.owner.standard,
        ):
            raise HalError(
                f"layer {layer.name!r} cannot share the cache of {layer.owner.name!r}: it needs "
                f"{layer.parts}, and that holds {layer.owner.parts}"
            )
    return layers, groups


def find_layer(layers: Mapping[str, Layer], name: str) -> Layer:
    try:
        return layers[name]
    except (KeyError, TypeError):
        raise HalError(f"no layer is named {name!r:.80}; there are {list(layers)!r:.200}") from None


def window_of(spec: Spec) -> int | None:
    return spec.reach if isinstance(spec, PagedSpec) else None


def _chunk_of(spec: Spec) -> int | None:
    return spec.chunk if isinstance(spec, Attention) else None


def _set_shard(group: Group) -> None:
    first, size = group.layers[0], group.page_size
    shard = group.shard = shard_of(first.spec)
    for layer in group.layers:
        if shard_of(layer.spec) != shard:
            raise HalError(
                f"cache group {group.name!r} has one page table, but layer {first.name!r} has "
                f"shard={shard} and {layer.name!r} has shard={shard_of(layer.spec)}"
            )
    if shard is not None:
        require_multiple("page_size", size, "shard.interleave", shard.interleave)
        size = require_int("page_size * shard.ranks", size * shard.ranks)
    group.virtual_page_size = size


def _packing(spec: Spec) -> str:
    """What gives packed entries their meaning. Equal parts do not show it."""
    if isinstance(spec, SparseAttention) and spec.cache_dtype is not None:
        return f"{spec.cache_dtype} in blocks of {spec.scale_block}, with rope_dim={spec.rope_dim}"
    return "unpacked entries"


def _default_page_size(driver: Driver, spec: Spec, limits: Limits, dtype: torch.dtype) -> int:
    """The size that gives the driver's default layout. It may have another for some specs."""
    default = driver.layout(spec, limits, dtype)
    ratio = spec.tokens_per_entry if isinstance(spec, PagedSpec) else 1
    for size in driver.page_size, *(n * ratio for part in default.values() for n in part.shape):
        with suppress(HalError):
            if driver.layout(spec, limits, dtype, size) == default:
                return size
    raise HalError(f"the {driver} gives {spec} a default page of no known size: pass page_size=")


def _require_span(layer: Layer, driver: Driver) -> None:
    span = layer.parts.setdefault(SPAN, layer.standard[SPAN])
    if span.dtype != torch.int32 or not span.shape:
        raise HalError(
            f"the {driver} gives {layer.spec} the {SPAN} {span}, which must be int32 cells"
        )


def _default_group(spec: Spec) -> str:
    if isinstance(spec, StateSpec):
        return "state"
    if chunk := _chunk_of(spec):
        return f"chunk-{chunk}"
    return f"window-{window_of(spec)}" if window_of(spec) else "full"


def _share(reader: Layer, owner: Layer, shared: Mapping[str, str]) -> None:
    where = f"layer {reader.name!r} cannot share the cache of {owner.name!r}"
    if not (isinstance(reader.spec, PagedSpec) and isinstance(owner.spec, PagedSpec)):
        raise HalError(f"{where}: only paged caches are shared")
    if isinstance(reader.spec, Compressor):
        raise HalError(f"{where}: a Compressor stores its own inputs")
    if (theirs := _packing(owner.spec)) != (ours := _packing(reader.spec)):
        raise HalError(f"{where}: that holds {theirs}, and it reads {ours}")
    if owner.name in shared:
        raise HalError(f"{where}, which owns none")
    if (chunk := _chunk_of(owner.spec)) not in (None, _chunk_of(reader.spec)):
        raise HalError(f"{where}: that keeps only a chunk of {chunk}, and it has another mask")
    kept, read = owner.spec.reach, reader.spec.reach
    if kept is not None and (read is None or read > kept):
        raise HalError(f"{where}: that keeps a window of {kept}, and it reads {read or 'all'}")
    reader.owner = owner


def _named_groups(layers: dict[str, Layer], given: Mapping[str, Sequence[str]]) -> dict[str, str]:
    named: dict[str, str] = {}
    for group, members in given.items():
        if isinstance(members, str) or not isinstance(members, Collection) or not members:
            raise HalError(f"cache group {group!r} must be a list of layers, not {members!r}")
        for name in members:
            if not isinstance(find_layer(layers, name).spec, PagedSpec | StateSpec):
                raise HalError(f"cache group {group!r} names layer {name!r}, which has no cache")
            if named.setdefault(name, group) != group:
                raise HalError(f"layer {name!r} is in cache groups {named[name]!r} and {group!r}")
    return named
