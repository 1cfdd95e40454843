"""A backend for tests: one real CK kernel, with faults planted around it."""
