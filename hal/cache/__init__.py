"""Cache groups, their memory, and moving sequences in and out of them."""
