"""Races AITER's kernels: its own choice as the rival, and each kernel as a candidate."""
