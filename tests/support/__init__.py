"""Factories and helpers that test modules share. A test module never imports another one."""
