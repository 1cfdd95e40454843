"""AITER as a backend: its own choice as the rival, and each of its kernels as a candidate."""
