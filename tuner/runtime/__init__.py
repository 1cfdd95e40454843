"""Implements dispatch: the torch functions, such as `tuner.gemm`, that run the tuned kernels.

Each op's module checks its arguments. `plans.py` caches a launch for each kind of call, and on a
cache miss `dispatcher.py` chooses the kernel from the tables and loads it.
"""
