"""The convolution's tile sizes."""

from typing import NamedTuple


class ConvTiles(NamedTuple):
    block: int  # channels
    runs: int
    run: int  # tokens that are loaded before any is used
    warps: int
    registers: int | None = None


def conv(short: bool) -> ConvTiles:
    return ConvTiles(256, 8, 1, 4) if short else ConvTiles(1024, 1, 16, 4)
