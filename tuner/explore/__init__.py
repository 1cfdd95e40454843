"""Explains a search without running it: its size, its likely length, and any one kernel in it."""
