"""Whole models in vLLM, with and without hal, side by side on one GPU."""
