"""The keys in an exported predictor, under Caffe2's name for them."""

from opreg.io.exported import Keys as predictor_constants

__all__ = ["predictor_constants"]
