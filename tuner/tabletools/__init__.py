"""Offline work on tables, ours or imported: read, merge, diff, check, and export to C++."""
