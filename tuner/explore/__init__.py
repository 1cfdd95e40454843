"""Answers a kernel engineer's questions about a space's size, its leaders, and one kernel."""
