"""Writing a model as ONNX: `trace` applies `translations`, and `model` saves their graph."""
