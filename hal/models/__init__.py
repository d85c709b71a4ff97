"""Model families, and what their caches need."""
