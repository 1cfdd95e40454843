"""Composable Kernel: C++ templates compiled for AMD GPUs into libraries that we load."""
