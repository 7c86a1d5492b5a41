"""Recurrent layers and cells, under Caffe2's blob names. See docs/models.md."""

from opreg.train.recurrent.cell import DropoutCell, MultiRNNCell, RNNCell
from opreg.train.recurrent.layers import LSTM, BasicRNN, BasicRNNCell, LSTMCell, LSTMInitializer
from opreg.train.recurrent.layers import layers_of as _LSTM  # noqa: F401  (Custom cells bind it.)

__all__ = [
    "LSTM",
    "BasicRNN",
    "BasicRNNCell",
    "DropoutCell",
    "LSTMCell",
    "LSTMInitializer",
    "MultiRNNCell",
    "RNNCell",
]
