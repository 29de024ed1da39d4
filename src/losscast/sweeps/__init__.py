"""A function over a grid of arguments, on any number of devices and hosts."""
