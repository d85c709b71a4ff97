"""What surrounds an exported sequence's tensors: its format, portion, identity and checksum."""

import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hal.errors import HalError, require_int
from hal.utils.tensors import host_bytes

WHOLE, PARTIAL = 2, 3  # formats; a release that knows only whole sequences refuses a part
HEADERS = {
    1: ("format", "length", "model"),
    WHOLE: ("format", "length", "model", "identity", "checksum"),
    PARTIAL: ("format", "length", "model", "identity", "checksum", "start", "only"),
}
Only: TypeAlias = Literal["pages", "state"] | None
ONLY: tuple[Only, ...] = None, "pages", "state"  # by the number that stands for each


class Portion(NamedTuple):
    """Of a sequence: its pages from a token on and its state, or only one of the two."""

    start: int = 0
    only: Only = None

    @staticmethod
    def asked(start: int, only: Only, length: int) -> "Portion":
        if not (only is None or (isinstance(only, str) and only in ONLY)):
            raise HalError(f"only is {only!r:.80}, and must be 'pages', 'state' or None")
        if require_int("start", start, 0, length) and only == "state":
            raise HalError(f"start is {start}, and a state has no range of tokens")
        return Portion(int(start), only)

    @staticmethod
    def held(data: Mapping[str, Tensor], length: int) -> "Portion":
        if number(data, "format") != PARTIAL:
            return Portion()
        only = require_int("the sequence's 'only'", number(data, "only"), 0, len(ONLY) - 1)
        return Portion.asked(number(data, "start"), ONLY[only], length)

    def has(self, paged: bool) -> bool:
        return self.only in (None, "pages" if paged else "state")

    def header(self) -> dict[str, Tensor]:
        if self == Portion():
            return {}
        numbers = {"format": PARTIAL, "start": self.start, "only": ONLY.index(self.only)}
        return {key: torch.tensor(value) for key, value in numbers.items()}


def sealed(data: Mapping[str, Tensor], identity: str | None = None) -> dict[str, Tensor]:
    whole = {"format": torch.tensor(WHOLE), **data}
    if identity is not None:
        whole["identity"] = torch.tensor(list(_encoded(identity)), dtype=torch.uint8)
    return whole | {"checksum": torch.tensor(_checksum(whole))}


def length_of(data: Mapping[str, Tensor], most: int) -> int:
    if not isinstance(data, Mapping):
        raise HalError(f"data must be a dict from export_sequence, not {data!r:.80}")
    header_keys(data)
    return require_int("length", number(data, "length"), 0, most)


def header_keys(data: Mapping[str, Tensor]) -> tuple[str, ...]:
    if (version := number(data, "format")) not in HEADERS:
        raise HalError(f"the sequence has format {version}, and this hal reads 1 to {PARTIAL}")
    return HEADERS[version]


def check(data: Mapping[str, Tensor], identity: str | None) -> None:
    if "checksum" in header_keys(data) and number(data, "checksum") != _checksum(data):
        raise HalError(
            "the sequence's checksum is wrong: it was damaged or changed after its export"
        )
    stated = None if identity is None else _encoded(identity)
    sent = bytes(host_bytes(tensor(data, "identity"))) if "identity" in data else None
    if sent != stated:
        theirs = None if sent is None else sent.decode(errors="replace")
        raise HalError(f"the sequence's identity is {theirs!r:.200}, and not {identity!r:.200}")


def tensor(data: Mapping[str, Tensor], key: str) -> Tensor:
    value = data.get(key)
    if not isinstance(value, Tensor):
        raise HalError(f"the sequence lacks the tensor {key!r}")
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        raise HalError(f"{key!r} must be a dense tensor that holds its values")
    return value


def number(data: Mapping[str, Tensor], key: str) -> int:
    value = tensor(data, key)
    if value.numel() != 1 or value.is_floating_point() or value.is_complex():
        raise HalError(f"the sequence lacks the integer tensor {key!r}")
    return int(value)


def _encoded(identity: str) -> bytes:
    if not isinstance(identity, str):
        raise HalError(f"identity must be text, not {identity!r:.80}")
    return identity.encode(errors="surrogatepass")


def _checksum(data: Mapping[str, Tensor]) -> int:
    """CRC-32 of every other key and its tensor's bytes, in the keys' order."""
    crc = 0
    for key in sorted(data.keys() - {"checksum"}):
        crc = zlib.crc32(host_bytes(tensor(data, key)), zlib.crc32(key.encode(), crc))
    return crc
