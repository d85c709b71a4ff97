"""What the Gluon kernels for Hopper share: layouts, and the barriers between their warpgroups."""

from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

Shared: TypeAlias = gl.shared_memory_descriptor

TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


def _either(owner: Any, name: str, older: str) -> Any:
    """Gluon's releases call some things by different names."""
    return getattr(owner, name if hasattr(owner, name) else older)


barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
async_load = _either(tma, "async_load", "async_copy_global_to_shared")
async_store = _either(tma, "async_store", "async_copy_shared_to_global")
async_gather = _either(async_copy, "async_load", "async_copy_global_to_shared")


@gluon.constexpr_function
def accumulator(columns: int, warps: int = 4) -> Any:
    return gl.NVMMADistributedLayout(
        [3, 0], warps_per_cta=[warps, 1], instr_shape=[16, columns, 16]
    )


@gluon.constexpr_function
def plain(rank: int) -> Any:
    """Row after row, without a swizzle."""
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> Shared:
    found = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(found.index(i), count=arrivals)
    return found


@gluon.jit
def of_batch(ring: Shared, number: gl.tensor) -> Shared:
    return ring.index((gl.cast(number, gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def await_turn(ring: Shared, number: gl.tensor) -> None:
    """Wait at a ring of barriers until this batch or chunk has passed."""
    lap = gl.cast(number, gl.uint32) // ring.shape[0]
    mbarrier.wait(of_batch(ring, number), (lap & 1).to(gl.int32))


@gluon.jit
def await_earlier(ring: Shared, batch: gl.tensor, back: gl.constexpr) -> None:
    """The same for the batch this far back, if there is one."""
    if batch >= back:
        await_turn(ring, batch - back)


@gluon.jit
def announce(ring: Shared, number: gl.tensor) -> None:
    """Once every warp of the partition has come here."""
    barrier()
    mbarrier.arrive(of_batch(ring, number))
