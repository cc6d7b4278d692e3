"""Image decoding and geometry, on Pillow and NumPy alone."""
