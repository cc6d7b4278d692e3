"""A workspace's paths, and its state in git and DVC."""
