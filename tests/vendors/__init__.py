"""The cuda driver's library kernels: on a GPU where there is one, and emulated otherwise."""
