"""Datasets: file discovery, annotations, the index, the split and the image cache."""
