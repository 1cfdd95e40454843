"""Kernels of our own in FlyDSL, compiled ahead of time to bare code objects."""
