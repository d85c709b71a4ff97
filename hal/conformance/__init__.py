"""The conformance kit: what every driver owes, as cases that a vendor can run."""
