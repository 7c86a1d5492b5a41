"""Importing this registers the operators that read and write files."""

from opreg.io import reports, text_files
from opreg.io.checkpoint import operators as checkpoints
from opreg.io.images import operators as images

__all__ = ["checkpoints", "images", "reports", "text_files"]
