"""The tensors behind the caches: carved from one allocation, or the engine's own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hal.cache.budget import Alignment, lay_out, most_units
from hal.cache.groups import Group, Layer, find_layer
from hal.errors import HalError, require_int
from hal.ops.base import Cache, Part, StateSpec
from hal.ops.span import SPAN
from hal.plugins.driver import Driver
from hal.utils.tensors import overlaps_itself

Regions = list[tuple[int, int]]


def allocate_bytes(size: int, driver: Driver, purpose: str) -> Tensor:
    device = driver.device
    # A CPU's allocator would promise the memory, and the process be killed for touching it.
    if device.type == "cpu" and size > (free := driver.free_memory()):
        raise HalError(f"cpu cannot hold {size} bytes of {purpose}: {free} are free")
    try:
        with torch.inference_mode(False):  # or calls outside that mode could not write it
            return torch.zeros(size, dtype=torch.uint8, device=device)
    except (RuntimeError, TypeError, MemoryError) as error:
        raise HalError(f"{device} cannot hold {size} bytes of {purpose}: {error}") from None


def allocate(
    groups: Mapping[str, Group], counts: Mapping[str, int], align: Alignment, driver: Driver
) -> tuple[dict[str, Cache], Regions]:
    placement = lay_out(groups, counts, align)
    memory = allocate_bytes(placement.allocation, driver, "caches")
    memory = memory[-memory.data_ptr() % placement.align :]

    def carve(offset: int, count: int, part: Part) -> Tensor:
        return (
            memory[offset : offset + count * part.bytes].view(part.dtype).view(count, *part.shape)
        )

    with torch.inference_mode(False):
        caches: dict[str, Cache] = {
            layer.name: {
                name: carve(placement.offsets[layer.name, name], counts[group.name], part)
                for name, part in layer.parts.items()
            }
            for group in groups.values()
            for layer in group.owners
        }
    return caches, [(memory.data_ptr(), placement.size)] if placement.size else []


def storage_regions(caches: Mapping[str, Cache]) -> Regions:
    storages = [part.untyped_storage() for cache in caches.values() for part in cache.values()]
    return sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages})


def check_bound(
    layers: Mapping[str, Layer], caches: Mapping[str, Cache], device: torch.device
) -> dict[str, int]:
    """Refuse tensors that do not fit the layout, and count each group's pages or slots."""
    if not isinstance(caches, Mapping):
        raise HalError(f"caches must be a dict from layers to their parts, not {caches!r:.80}")
    for name, cache in caches.items():
        layer = find_layer(layers, name)
        if not isinstance(cache, Mapping):
            raise HalError(f"layer {name!r} needs a dict with the parts {list(layer.parts)}")
        if layer.group is None and cache:
            raise HalError(f"layer {name!r} has no cache to bind")
    counts: dict[str, int] = {}
    for layer in layers.values():
        if layer.group is None or layer.owner:
            continue
        cache = caches.get(layer.name, {})
        _check_names(layer, cache)
        for name, tensor in cache.items():
            where = f"layer {layer.name!r}, part {name!r}"
            _check_part(
                where,
                tensor,
                (layer.standard if layer.is_bare(cache) else layer.parts)[name],
                device,
            )
            unit = layer.group.unit
            require_int(f"{where}: the number of {unit}s", len(tensor), 1, most_units(layer.group))
            count = counts.setdefault(layer.group.name, len(tensor))
            if len(tensor) != count:
                raise HalError(f"{where} has {len(tensor)} {unit}s, and its group has {count}")
        if len({tensor.data_ptr() for tensor in cache.values()}) < len(cache):
            raise HalError(f"layer {layer.name!r}: two of its parts start at one address")
    for name, cache in caches.items():
        owner = layers[name].owner
        if owner and cache and _identity(cache) != _identity(caches[owner.name]):
            raise HalError(f"layer {name!r} shares the cache of {owner.name!r}, and got another")
    return counts


def _identity(cache: Cache) -> object:
    return {n: isinstance(t, Tensor) and (t.data_ptr(), t.stride()) for n, t in cache.items()}


def _check_names(layer: Layer, cache: Cache) -> None:
    given, wanted = set(cache) - {SPAN}, set(layer.parts) - {SPAN}
    bare = isinstance(layer.spec, StateSpec) and layer.spec.allows_bare_state and given == {"state"}
    if not (given == wanted or bare) or (SPAN in cache and SPAN not in layer.parts):
        raise HalError(f"layer {layer.name!r} needs the parts {list(layer.parts)}, not {[*cache]}")


def _check_part(where: str, tensor: Tensor, part: Part, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise HalError(f"{where} must be a tensor, not {tensor!r:.80}")
    if (tensor.shape[1:], tensor.dtype, tensor.device) != (part.shape, part.dtype, device):
        raise HalError(
            f"{where} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, and must be "
            f"{part.dtype} [n, {', '.join(map(str, part.shape))}] on {device}"
        )
    if (tensor.stride(-1) != 1 and part.shape[-1] > 1) or overlaps_itself(tensor):
        raise HalError(
            f"{where} has strides {tensor.stride()}: the last must be 1, and no two elements "
            "may share an address"
        )
