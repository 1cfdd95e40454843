"""Checking and timing: the only code, with dispatch, that touches a GPU."""
