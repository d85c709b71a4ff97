"""One budget for pages and states, with a prefix cache. Only `storage` and `pool` see tensors."""
