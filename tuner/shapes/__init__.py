"""Where the shapes to tune come from."""
