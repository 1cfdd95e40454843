"""From shapes to winners. `run.tune` is the way in; nothing here knows a backend by name."""
