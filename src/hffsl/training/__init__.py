"""Pretraining, imprinting and fine-tuning, as functions of a dataset and the settings."""
