"""Scheduled and remote execution: retraining runs, work pools and child processes."""
