"""Implements dispatch: the torch functions that run the kernels that the tables name."""
