"""Compiles Composable Kernel's C++ templates for AMD GPUs, and loads the resulting libraries."""
