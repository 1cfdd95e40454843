"""Holds the backends, each of which is one source of kernels: CK, FlyDSL, Triton or torch.

A backend is a package whose modules list their kernel families in `FAMILIES`.
`kernels/registry.py` finds the families.
"""
