"""Batches of images from a database: ImageInput."""
