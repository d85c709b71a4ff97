"""Pages of entries: writing them, attending to chosen ones, and pooling them."""
