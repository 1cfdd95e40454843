"""One GPU: torch's view of it, its runtime library, and the launcher of bare code objects."""
