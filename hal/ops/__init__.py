"""A file per mixer: its spec, its checks and its float64 reference."""
