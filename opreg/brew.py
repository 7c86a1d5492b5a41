"""Layers: `brew.fc(model, "x", "y", dim_in=4, dim_out=2)` adds an operator and its parameters.

A layer's other keywords become its operator's arguments. Defaults come from the model's
`arg_scope`, then from any `with brew.arg_scope(...)` around the call.
"""

from opreg.train.layers import (
    dense,
    normalization,
    recurrent,
    sampling,
    simple,
    tables,
    training,
    windows,
)
from opreg.train.layers.defaults import Layer, arg_scope, with_defaults
from opreg.train.optimizers import clipping

_imported = set(vars())  # So that `__all__` can leave them out.


drop_connect = with_defaults(dense.drop_connect)
elementwise_linear = with_defaults(dense.elementwise_linear)
fc = with_defaults(dense.fc)

average_pool = with_defaults(simple.average_pool)
conv = with_defaults(windows.conv)
conv_nd = with_defaults(windows.conv_nd)
conv_transpose = with_defaults(windows.conv_transpose)
deform_conv = with_defaults(windows.deform_conv)
group_conv = with_defaults(windows.group_conv)
max_pool = with_defaults(simple.max_pool)
max_pool_with_index = with_defaults(windows.max_pool_with_index)
spatial_transformer = with_defaults(windows.spatial_transformer)
unpool = with_defaults(simple.unpool)

batch_renorm = with_defaults(normalization.batch_renorm)
instance_norm = with_defaults(normalization.instance_norm)
layer_norm = with_defaults(normalization.layer_norm)
lrn = with_defaults(normalization.lrn)
spatial_bn = with_defaults(normalization.spatial_bn)
spatial_gn = with_defaults(normalization.spatial_gn)

gru = with_defaults(recurrent.gru)
lstm = with_defaults(recurrent.lstm)
rnn = with_defaults(recurrent.rnn)

growing_embedding = with_defaults(tables.growing_embedding)
negative_sampling = with_defaults(sampling.negative_sampling)

accuracy = with_defaults(simple.accuracy)
arg_min = with_defaults(simple.arg_min)
batch_mat_mul = with_defaults(simple.batch_mat_mul)
concat = with_defaults(simple.concat)
depth_concat = with_defaults(simple.depth_concat)
dropout = with_defaults(simple.dropout)
mat_mul = with_defaults(simple.mat_mul)
maxout = with_defaults(simple.maxout)
prelu = with_defaults(simple.prelu)
reduce_sum = with_defaults(simple.reduce_sum)
relu = with_defaults(simple.relu)
rrelu = with_defaults(simple.rrelu)
softmax = with_defaults(simple.softmax)
sub = with_defaults(simple.sub)
sum = with_defaults(simple.sum)
tanh = with_defaults(simple.tanh)
transpose = with_defaults(simple.transpose)

add_weight_decay = with_defaults(clipping.add_weight_decay)
cond = with_defaults(training.cond)
db_input = with_defaults(training.db_input)
image_input = with_defaults(training.image_input)
iter = with_defaults(training.iter)
loop = with_defaults(training.loop)


__all__ = [name for name in vars() if name not in _imported and name[0] != "_"]
__all__ += ["Register", "arg_scope", "has_helper"]
_registered: dict[str, Layer] = {}


def __getattr__(name: str) -> Layer:
    if name not in _registered:
        raise AttributeError(f"brew has no layer '{name}'; brew.Register adds one")
    return _registered[name]


def has_helper(helper: Layer | str) -> bool:
    """Whether this module has a layer of that name."""
    name = helper if isinstance(helper, str) else helper.__name__
    return name in __all__ or name in _registered


def Register(helper: Layer) -> None:
    """Make `helper(model, ...)` a layer of this module, under its own name."""
    if helper.__name__ in {*globals(), *_registered}:
        raise AttributeError(f"brew already has the name '{helper.__name__}'")
    _registered[helper.__name__] = with_defaults(helper)
