"""From a batch to the tables that kernels read."""
