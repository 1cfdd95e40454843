"""Runs AITER's ops during tuning: with AITER's default kernel, or with a kernel that we choose."""
