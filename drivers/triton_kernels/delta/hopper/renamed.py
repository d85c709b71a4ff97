"""What Gluon's releases call by different names."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma


def _either(owner: Any, name: str, older: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else older)


barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
async_load = _either(tma, "async_load", "async_copy_global_to_shared")
async_store = _either(tma, "async_store", "async_copy_shared_to_global")
