"""This backend compiles our own FlyDSL kernels ahead of time, to bare code objects."""
