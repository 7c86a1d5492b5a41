"""Running a net at each step of a sequence. `rnn_cell` is built on it."""

from opreg.train.recurrent.network import recurrent_net

__all__ = ["recurrent_net"]
