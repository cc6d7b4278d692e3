"""Dataset sources for the presets. Each source populates an empty directory."""
