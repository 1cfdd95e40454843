"""AITER's side of things: its tables, its installs, its logs and its lookup."""
