"""Writes and applies the export folder, to which each consumer of our tables adds one part."""
