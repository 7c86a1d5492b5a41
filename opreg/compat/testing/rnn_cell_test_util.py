"""The activations that Caffe2's tests of recurrent cells build their references from."""

from numpy import tanh

from opreg.testing.reference.recurrent import sigmoid

__all__ = ["sigmoid", "tanh"]
