"""References for the quantization family."""
