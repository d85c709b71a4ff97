"""Mamba2 and lightning attention, which are one scan."""
