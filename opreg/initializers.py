"""How parameters get their first values: arguments for `ModelHelper.create_param`."""

from opreg.train.initializers import (
    MSRA,
    ExternalInitializer,
    Glorot,
    He,
    Initializer,
    LeCun,
    PseudoFP16Initializer,
    ReversePseudoFP16Initializer,
    Xavier,
)

__all__ = [
    "MSRA",
    "ExternalInitializer",
    "Glorot",
    "He",
    "Initializer",
    "LeCun",
    "PseudoFP16Initializer",
    "ReversePseudoFP16Initializer",
    "Xavier",
]
