"""Sparse attention for Hopper, in Gluon. Only `host` can be imported with any Triton."""
