"""Metrics, calibration, model selection, plots and the promotion gate."""
