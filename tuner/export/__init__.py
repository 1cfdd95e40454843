"""The export folder, to which each consumer of our tables contributes one part."""
