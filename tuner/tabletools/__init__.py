"""Reads, merges, compares and checks tables without a GPU, and exports them to C++."""
