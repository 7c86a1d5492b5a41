"""Model files, databases and checkpoints."""
