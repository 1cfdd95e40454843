"""Gives access to one GPU: its properties, its runtime library, and a kernel launcher."""
