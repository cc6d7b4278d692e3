"""The DVC pipeline: its declaration, its stages and how they run."""
