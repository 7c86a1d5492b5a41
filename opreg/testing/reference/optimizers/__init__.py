"""References for the optimizers family."""
