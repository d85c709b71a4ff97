"""Arrays and tensors, with nothing in them that is particular to a mixer or a cache."""
