"""Device functions that read and write the cells of a checkpoint, whole or in two planes.

`hal_drivers.planes` defines the planes. `cells` are addresses in the first, and the second lies
`S.plane_stride` further on. That is 0 for a checkpoint that is stored whole.
"""

import triton.language as tl

from ... import planes
from .language import inline, narrow

QUIET_NAN = tl.constexpr(planes.QUIET_NAN)


@inline
def joined(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return ((high.to(tl.int32) << 16) + low.to(tl.int32)).to(tl.float32, bitcast=True)


@inline
def bits_of(x: tl.tensor) -> tl.tensor:
    """The lower half of these is the second plane."""
    return tl.where(x == x, x.to(tl.int32, bitcast=True), QUIET_NAN)


@inline
def first_plane(bits: tl.tensor) -> tl.tensor:
    return ((bits + 0x8000) >> 16).to(tl.int16)


@inline
def load_rounded(cells: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The first plane alone, as bfloat16; or the whole checkpoint, in its own type."""
    if S.plane_stride > 0:
        cells = cells.to(tl.pointer_type(tl.bfloat16))
    return tl.load(cells, mask, 0.0)


@inline
def load_cells(cells: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """All their bits, as float32."""
    x = tl.load(cells, mask, 0, eviction_policy="evict_first")
    if S.plane_stride > 0:
        x = joined(x, tl.load(cells + S.plane_stride, mask, 0, eviction_policy="evict_first"))
    return x.to(tl.float32)


@inline
def store_cells(cells: tl.tensor, x: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    if S.plane_stride > 0:
        bits = bits_of(x)
        tl.store(cells, first_plane(bits), mask)
        tl.store(cells + S.plane_stride, bits.to(tl.int16), mask)
    else:
        tl.store(cells, narrow(x, cells.dtype.element_ty), mask)
