"""Finds the shapes to tune in models, logs, traces, recordings and lists."""
