"""Classifiers: from images to predictions."""
