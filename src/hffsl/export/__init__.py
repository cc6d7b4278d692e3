"""Self-contained models: the export directory, the MLflow pyfunc and the ONNX graph."""
