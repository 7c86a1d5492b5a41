"""The GRU counterparts of `rnn_cell.LSTM` and `rnn_cell.LSTMCell`."""

from opreg.train.recurrent.layers import GRU, GRUCell

__all__ = ["GRU", "GRUCell"]
