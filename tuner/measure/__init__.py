"""Checks and times kernels on a GPU. Apart from runtime dispatch, only this package runs GPU work.

`bench` runs the trials that `trial` defines, `check` compares results with the reference, `runoff`
compares the finalists' times, and `sharing` detects another process on the GPU.
"""
