"""Compiles kernels and caches the results, for every backend.

A recipe (`recipe.py`) says what to compile. `builder.py` queues recipes and compiles them in
batches, and `cache.py` stores the compiled files.
"""
