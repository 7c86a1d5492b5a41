"""Embedding tables and sparse optimizers for PyTorch. See docs/pytorch.md."""

from opreg.torch._checkpoints import Checkpoints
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
from opreg.torch._growing import GrowingEmbedding, GrowingEmbeddingBag
from opreg.torch._quantized import quantize
from opreg.torch._tables import Embedding, EmbeddingBag

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Checkpoints",
    "DecayAdagrad",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "Ftrl",
    "GrowingEmbedding",
    "GrowingEmbeddingBag",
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
    "quantize",
    "shard",
]
