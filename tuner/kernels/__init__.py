"""What all backends share: kernel families and their registry, search spaces, the cost model."""
