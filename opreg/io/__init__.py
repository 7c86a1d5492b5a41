"""Model files, weight files, databases and checkpoints."""

from opreg.io.messages import load_net, load_plan, save_net
from opreg.io.models import Model, load_model
from opreg.io.weights import load_weights, save_weights

__all__ = [
    "Model",
    "load_model",
    "load_net",
    "load_plan",
    "load_weights",
    "save_net",
    "save_weights",
]
