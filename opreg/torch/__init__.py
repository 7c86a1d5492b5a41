"""Embedding tables and sparse optimizers for PyTorch. See docs/pytorch.md."""

from opreg.torch._classes import (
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
    SparseAdam,
    Storm,
    Wngrad,
    optimizer_for,
)
from opreg.torch._clipping import clip_grad_norm_
from opreg.torch._collection import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedTensor,
    PoolingType,
)
from opreg.torch._convert import convert
from opreg.torch._distributed.sharding import shard
from opreg.torch._tables import Embedding, EmbeddingBag

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "DecayAdagrad",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "Ftrl",
    "KeyedTensor",
    "Lars",
    "PoolingType",
    "RAdam",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseAdam",
    "SmartDecayAdam",
    "SparseAdam",
    "Storm",
    "Wngrad",
    "clip_grad_norm_",
    "convert",
    "optimizer_for",
    "shard",
]
