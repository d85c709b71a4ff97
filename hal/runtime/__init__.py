"""Running steps: the choice of kernels, planning and dispatch."""
