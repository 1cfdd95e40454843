"""What a kernel engineer asks of a space: its size, its leaders, and one kernel in detail."""
