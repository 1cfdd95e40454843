"""Compiles our own kernels in FlyDSL, AMD's Python kernel language, to GPU code objects.

The kernels are in `instances/flydsl`. They are compiled ahead of time, and launched without FlyDSL.
"""
