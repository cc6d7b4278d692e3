"""Heads, which score embeddings against classes: the cosine head and the four baselines."""
