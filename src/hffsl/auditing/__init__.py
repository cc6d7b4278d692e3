"""Finds the images and classes of a dataset that are probably wrong."""
