"""Moving a sequence's pages and slots from one runtime's memory straight into another's, by NIXL.

The sender makes an offer, which says where they lie, and the receiver reads them. The offer holds
an export of no tokens, so it is held to all that an import checks, and then to the layout.
"""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hal.cache import envelope, history
from hal.cache.access import StandardAccess
from hal.cache.groups import Group, Layer
from hal.cache.transfer import reached_pages
from hal.errors import HalError, require_int, require_positive
from hal.runtime import Runtime
from hal.utils.fields import Array, ByGroup, Ints, for_group
from hal.utils.tensors import host_bytes

EXPORT = "export/"  # before the keys of the export, in an offer
POLL_SECONDS = 1e-4
INSTEAD = "use export_sequence instead"


class _Share(NamedTuple):
    """A layer's pages of a sequence, or its slot."""

    layer: Layer
    paged: bool
    units: Array


class Endpoint:
    """A NIXL agent with which a runtime's caches are registered, until `close`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._regions = runtime, runtime.regions()
        self._layout = _layout(runtime)
        self._caches = runtime.caches  # registered memory must outlive a later `bind`
        device = runtime.driver.device
        self._memory, self._device = "DRAM" if device.type == "cpu" else "VRAM", device.index or 0
        self._peers: dict[bytes, Any] = {}  # their names, by their metadata
        try:
            library = import_module("nixl")
        except ImportError as error:
            raise HalError(f"install hal with the extra [nixl]: {error}") from None
        with _nixl_errors("register the caches"):
            self._agent = library.nixl_agent(f"hal-{uuid.uuid4()}")
            regions = [(address, size, self._device, "") for address, size in self._regions]
            self._registered = self._agent.register_memory(regions, self._memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._agent is None:
            return
        agent, self._agent = self._agent, None
        with _nixl_errors("release the caches"):
            for peer in set(self._peers.values()):
                agent.remove_remote_agent(peer)
            agent.deregister_memory(self._registered)

    def offer(
        self,
        length: int,
        *,
        pages: ByGroup[Ints] | None = None,
        slot: ByGroup[int] | None = None,
        identity: str | None = None,
        start: int = 0,
    ) -> dict[str, Tensor]:
        """What another endpoint needs to read this sequence: a few small tensors on the CPU.

        The arguments are those of `Runtime.export_sequence`, but `start` must begin a page. This
        waits for the current stream. Leave the pages and the slot alone until they have been read.
        """
        shares = self._shares(length, pages, slot, start)
        self._wait_for_the_device()
        for layer, paged, units in shares:
            if not paged:
                history.verify(layer, units.tolist(), [(length, 0, 0)])
        export = self._runtime.export_sequence(
            length, pages=pages, identity=identity, start=length, only="pages"
        )
        offer = {EXPORT + key: tensor.cpu() for key, tensor in export.items()}
        offer["start"] = torch.tensor(start)
        offer["layout"] = _as_tensor(json.dumps(self._layout).encode())
        offer["memory"] = _as_tensor(self._memory.encode())
        offer["agent"] = _as_tensor(self._agent.get_agent_metadata())
        offer["pieces"] = torch.from_numpy(self._pieces(shares))
        return envelope.sealed(offer)

    def read(
        self,
        offer: Mapping[str, Tensor],
        *,
        pages: ByGroup[Ints] | None = None,
        slot: ByGroup[int] | None = None,
        identity: str | None = None,
        start: int = 0,
        timeout: float = 60.0,
    ) -> int:
        """Copy an offered sequence into these pages and this slot, and return its length.

        A refusal leaves the caches as they were. If the copy itself fails, or takes more than
        `timeout` seconds, the pages and the slot may hold anything.
        """
        require_positive("timeout", timeout)
        if not isinstance(offer, Mapping) or "pieces" not in offer:
            raise HalError(f"offer must be a dict from Endpoint.offer, not {offer!r:.80}")
        envelope.check(offer, identity=None)
        export = {key.removeprefix(EXPORT): x for key, x in offer.items() if key.startswith(EXPORT)}
        length = envelope.length_of(export, self._runtime.limits.context)
        _require_layout(json.loads(_as_bytes(offer, "layout")), self._layout)
        shares = self._shares(length, pages, slot, start)
        if (offered := envelope.number(offer, "start")) != start:
            raise HalError(f"the offer has start={offered}, and this call start={start}")
        self._runtime.import_sequence(
            export, pages=pages, identity=identity, start=length, only="pages"
        )

        self._wait_for_the_device()  # earlier steps may still use these pages
        if len(pieces := self._pieces(shares)):
            self._copy(offer, pieces, timeout)
        for layer, paged, units in shares:
            if not paged:
                layer.left.pop(int(units[0]), None)
        return length

    def _copy(self, offer: Mapping[str, Tensor], pieces: Array, timeout: float) -> None:
        agent, metadata = self._agent, _as_bytes(offer, "agent")
        theirs = envelope.tensor(offer, "pieces").cpu().numpy()
        with _nixl_errors("read the sequence"):
            if metadata not in self._peers:
                self._peers[metadata] = agent.add_remote_agent(metadata)
            targets = agent.get_xfer_descs(pieces, self._memory)
            sources = agent.get_xfer_descs(theirs, _as_bytes(offer, "memory").decode())
            handle = agent.initialize_xfer("READ", targets, sources, self._peers[metadata])
            state, deadline = agent.transfer(handle), time.monotonic() + timeout
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                state = agent.check_xfer_state(handle)
            agent.release_xfer_handle(handle)  # which cancels one that is under way
        if state != "DONE":
            cause = f"it took more than {timeout} seconds" if state == "PROC" else "it failed"
            raise HalError(f"NIXL could not read the sequence: {cause}")

    def _shares(self, length: int, pages: Any, slot: Any, start: int) -> list[_Share]:
        """In the order of the layers' names, which both sides have in common."""
        runtime, shares = self._runtime, []
        if self._agent is None:
            raise HalError("this endpoint is closed")
        if runtime.regions() != self._regions:
            raise HalError("the runtime was bound to other caches since: make another endpoint")
        require_int("start", start, 0, require_int("length", length, 0, runtime.limits.context))
        for group in runtime.groups.values():
            option = "pages" if group.paged else "slot"
            given = for_group(option, pages if group.paged else slot, group.name, runtime.groups)
            if given is None:
                raise HalError(f"cache group {group.name!r} needs {option}=")
            units = _units(group, given, start, length)
            shares += [_Share(layer, group.paged, units) for layer in group.owners]
        return sorted(shares, key=lambda share: str(share.layer.name))

    def _pieces(self, shares: list[_Share]) -> Array:
        """[n, 3] of (address, bytes, device), as NIXL takes them."""
        pieces = [np.zeros((0, 3), np.int64)]
        for layer, _, units in shares:
            for _, part in sorted(layer.cache.items()):
                addresses = part.data_ptr() + units * part.stride(0) * part.element_size()
                columns = np.broadcast_arrays(addresses, part[0].nbytes, self._device)
                pieces.append(np.stack(columns, axis=1))
        return np.concatenate(pieces)

    def _wait_for_the_device(self) -> None:
        if (stream := self._runtime.driver.stream()) is not None:
            stream.synchronize()


def _units(group: Group, given: Any, start: int, length: int) -> Array:
    if not group.paged:
        return np.array([require_int("slot", given, 0, group.count - 1)])
    if start % (size := group.virtual_page_size):
        raise HalError(f"start is {start}, and must begin a page of {size} tokens")
    return reached_pages(group, start, length, given)[1]


def _layout(runtime: Runtime) -> dict[str, dict[str, Any]]:
    """By layer, all that gives the bytes of a page or slot their meaning."""
    layout = {}
    for group in runtime.groups.values():
        for layer in group.owners:
            # A driver's own parts may have the standard shapes, and mean something else.
            standard = isinstance(layer.access, StandardAccess)
            entry: dict[str, Any] = {"layout": "standard" if standard else runtime.driver.name}
            if group.paged:
                entry |= {"page_size": group.page_size, "its group's window": group.window}
            else:
                entry["limits.drafts"] = runtime.limits.drafts
            for name, part in layer.cache.items():
                if not part[0].is_contiguous():
                    raise HalError(
                        f"layer {layer.name!r}, part {name!r} has strides {part.stride()}, so a "
                        f"{group.unit} of it is not one run of bytes: {INSTEAD}"
                    )
                entry[f"part {name}"] = f"{part.dtype} {list(part.shape[1:])}"
            layout[str(layer.name)] = entry
    return layout


def _require_layout(theirs: dict[str, dict[str, Any]], ours: dict[str, dict[str, Any]]) -> None:
    if lone := theirs.keys() ^ ours.keys():
        raise HalError(f"only one side has a cache for the layer {min(lone)!r:.80}")
    for name, entry in ours.items():
        for key in entry | theirs[name]:
            if (there := theirs[name].get(key)) != (here := entry.get(key)):
                raise HalError(
                    f"the layouts differ: layer {name!r} has {key!r:.80} = {there!r:.80} there, "
                    f"and {here!r} here; {INSTEAD}"
                )


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _as_bytes(offer: Mapping[str, Tensor], key: str) -> bytes:
    return bytes(host_bytes(envelope.tensor(offer, key)))


@contextmanager
def _nixl_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions have no base of their own
        raise HalError(f"NIXL could not {action}: {type(error).__name__}: {error}") from error
