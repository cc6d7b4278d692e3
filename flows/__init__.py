"""Prefect flows: one for each stage, and `retrain`. The logic is in the lower layers.

A worker imports these modules before a flow can call `apply_environment_defaults`, so they must not
import MLflow, Great Expectations, ONNX Runtime or huggingface_hub at module level.
"""
