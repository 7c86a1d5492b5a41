"""Rewriting a net for inference. Each pass takes a valid graph and leaves a valid one."""

from collections.abc import Callable

from opreg.inference.passes.affine import fold_affine
from opreg.inference.passes.attention import fold_transposes, fuse_attention
from opreg.inference.passes.buffers import gather_weights, reuse_buffers
from opreg.inference.passes.formulas import fix_exponents, fuse_formulas
from opreg.inference.passes.fusion import (
    fuse_depthwise,
    fuse_epilogues,
    pack_weights,
    products_to_fc,
    widen_half_products,
)
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.layout import move_channels_last
from opreg.inference.passes.quantization import make_integer_layers
from opreg.inference.passes.recoding import tabulate_codes
from opreg.inference.passes.requantization import fuse_integer_epilogues
from opreg.inference.passes.simplify import drop_copies, drop_dead, fold_constants

Pass = Callable[[Graph], None]

PASSES: tuple[Pass, ...] = (
    drop_copies,
    drop_dead,
    make_integer_layers,
    fold_constants,
    fix_exponents,
    fuse_formulas,
    drop_dead,
    widen_half_products,
    products_to_fc,
    fuse_attention,
    fold_transposes,
    drop_dead,
    fold_affine,
    fuse_integer_epilogues,
    tabulate_codes,
    move_channels_last,
    drop_dead,
    pack_weights,
    fuse_epilogues,
    fuse_integer_epilogues,
    fuse_depthwise,
    gather_weights,
    reuse_buffers,  # Last, because values share blobs after it.
)
