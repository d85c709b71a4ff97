"""What surrounds an exported sequence's tensors: its format, identity and checksum."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from hal.errors import HalError
from hal.utils.tensors import host_bytes

FORMAT = 2
HEADERS = {
    1: ("format", "length", "model"),
    2: ("format", "length", "model", "identity", "checksum"),
}


def sealed(data: Mapping[str, Tensor], identity: str | None = None) -> dict[str, Tensor]:
    whole = {"format": torch.tensor(FORMAT), **data}
    if identity is not None:
        whole["identity"] = torch.tensor(list(_encoded(identity)), dtype=torch.uint8)
    return whole | {"checksum": torch.tensor(_checksum(whole))}


def header_keys(data: Mapping[str, Tensor]) -> tuple[str, ...]:
    if (version := number(data, "format")) not in HEADERS:
        raise HalError(f"the sequence has format {version}, and this hal reads 1 to {FORMAT}")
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
