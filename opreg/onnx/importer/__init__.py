"""Lowering ONNX models onto opreg's operators."""
