"""Holds one module for each command that is not an op."""
