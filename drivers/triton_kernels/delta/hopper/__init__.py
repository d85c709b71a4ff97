"""The delta rule's prefill as one Gluon kernel for Hopper."""
