"""Backends say how an op is computed. Each is a package, listed in `kernels/registry.py`."""
