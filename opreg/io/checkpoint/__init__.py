"""Checkpoints: blobs in a database."""
