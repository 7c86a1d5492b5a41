"""Writing a model as ONNX: `trace` applies `rules` to build a `graph`, and `model` saves it."""
