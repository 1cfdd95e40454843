"""Holds what all backends share: kernel families, their registry, spaces and the cost model."""
