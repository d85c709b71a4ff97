"""Scripts that measure hal. Run those with relative imports by `python -m`."""
