"""The indexer of sparse attention: one kernel scores the entries, and another keeps the best."""
