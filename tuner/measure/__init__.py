"""Checks and times kernels. Apart from dispatch, only this package runs work on a GPU."""
