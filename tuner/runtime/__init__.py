"""Dispatch: the torch functions that run the kernels of the tables."""
