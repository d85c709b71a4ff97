"""Running steps: the choice of kernels, planning and dispatch."""

from hal.runtime.runtime import Runtime
from hal.runtime.step import Step

__all__ = ["Runtime", "Step"]
