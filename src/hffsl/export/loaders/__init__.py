"""The entry points of exported models, which bundle a copy of this code."""
