"""Describes the programs that read our tables and launch kernels. See `base.Consumer`.

Dispatch and TunableOp are here. A larger consumer has a package of its own, and
`tuner/all_consumers.py` lists them all.
"""
