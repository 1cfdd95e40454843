"""Reads AITER's tables, installs and logs, and reproduces its lookup."""
