"""A file per topic. `hal.conformance.case` finds them, and says how to write a case."""
