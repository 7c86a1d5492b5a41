"""opreg's update rules as `torch.optim.Optimizer` classes. See docs/optimizers.md.

They update CPU and CUDA tensors in place and take dense and sparse gradients. Where PyTorch has
the same rule, the arguments, the results and the keys of `state_dict` are PyTorch's.
"""

from opreg.torch._rules import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    DecayAdagrad,
    Ftrl,
    Lars,
    RAdam,
    RMSprop,
    RowWiseAdagrad,
    RowWiseAdam,
    SmartDecayAdam,
    Storm,
    Wngrad,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "DecayAdagrad",
    "Ftrl",
    "Lars",
    "RAdam",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseAdam",
    "SmartDecayAdam",
    "Storm",
    "Wngrad",
]
