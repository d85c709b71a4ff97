"""What the Triton kernels share: launching, tiles, rings and spans."""
