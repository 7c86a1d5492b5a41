"""References for the detection family."""
