"""The built-in drivers. They use only the public names of `hal` and `hal.plugins`."""
