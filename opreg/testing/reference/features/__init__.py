"""References for feature processing."""
