"""Provides what all backends share to describe, prune and rank their kernels.

`family` is the interface to one backend's kernels for one kind of problem, and `registry` finds the
families. `generated` is the base of those that make kernels from a `space` of parameters: it keeps
the kernels in a `grid`, estimates their times with `cost`, and sorts them with `ordering`.
"""
