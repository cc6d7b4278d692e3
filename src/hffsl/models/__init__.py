"""The parts of a classifier (network, transform and head), and its file format."""
