"""The settings: their schema, the presets, and params.yaml."""
