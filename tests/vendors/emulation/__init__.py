"""CPU arithmetic in place of the libraries' compiled code, under their real Python and schemas.

It asserts the limits that their sources state, and spoils what they would spoil. It is our reading
of those sources, and proves nothing about a device.
"""
