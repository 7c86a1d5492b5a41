"""Embedding tables and sparse optimizers for PyTorch.

In an optimizer's formula, `p` is the parameter, `g` its gradient, and `t` the number of the step.
`weight_decay p` is added to `g` first, unless the formula has it. A sparse step changes only the
rows that it touches. Every optimizer also takes these keywords, for itself or for a group:

- `state_dtype`: `torch.bfloat16` halves the state. None does so beside half parameters, where the
  rule allows. The default is `torch.float32`.
- `stochastic_rounding`: False rounds halves to nearest.
- `seed`: decides that rounding, with the count of steps. It does not follow `torch.manual_seed`,
  so ranks stay equal.
- `coalesce`: False applies the repeats in a gradient of PyTorch's own tables one after another.
- `loss_scale`: the gradient is divided by it first.
- `maximize`: True ascends.
"""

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
