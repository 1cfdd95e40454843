"""Holds recipes, the cache of their builds, and the queue that batches them."""
