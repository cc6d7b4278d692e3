"""Runtimes that compute predictions from decoded pixels."""
