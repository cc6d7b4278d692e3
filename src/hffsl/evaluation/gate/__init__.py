"""The promotion gate. Only `inspector` imports torch, and only changed data needs it."""
