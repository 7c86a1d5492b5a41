"""References for the elementwise family."""
