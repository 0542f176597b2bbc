"""Writing an agent as one ONNX file."""
