"""Annotation formats. Each module relabels the entries of its format and keeps the others."""
