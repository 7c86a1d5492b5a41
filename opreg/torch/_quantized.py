"""Tables of 8, 4 or 2-bit rows, for serving."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from opreg.errors import Error
from opreg.graph.operators import CreateOperator
from opreg.runtime.workspace import Workspace
from opreg.torch import _lookups, _memory
from opreg.torch._convert import tables_in
from opreg.torch._gradients import Request
from opreg.torch._growing import Growing, GrowingEmbedding, GrowingEmbeddingBag, Indexed
from opreg.torch._host import on_huge_pages
from opreg.torch._slots import Slots
from opreg.torch._tables import Bags, Table

_PLAIN = GrowingEmbedding.forward, GrowingEmbeddingBag.forward


def _codes(table: Any, bits: int) -> Any:
    """Return a table's rows in the layout of FloatToFused8BitRowwiseQuantized and its kin."""
    weight = table.weight.detach()
    (rows, width), per_byte = weight.shape, 8 // bits
    shape = rows, -(-width // per_byte) + (8 if bits == 8 else 4)
    codes = on_huge_pages(_memory.zeros(shape, torch.uint8, _memory.folder_of(weight)))
    workspace = Workspace()
    operator = CreateOperator(f"FloatToFused{bits}BitRowwiseQuantized", "rows", "codes")
    for part in _memory.parts(weight):
        values = weight[part].to("cpu", torch.float32)
        if table.max_norm is not None:
            values = values.renorm(table.norm_type, 0, table.max_norm)
        # A last byte is filled with copies, which leave the row's range as it is.
        values = torch.cat([values, values[:, :1].expand(-1, -width % per_byte)], 1)
        workspace.share("rows", values.numpy())
        try:
            workspace.run(operator)
        except Error:
            largest = values.nan_to_num(0, 0, 0).abs().max()
            raise ValueError(f"{bits}-bit rows cannot hold values up to {largest:g}") from None
        codes[part] = torch.from_numpy(workspace.view("codes"))
    return codes


class QuantizedEmbedding(Table):
    """Rows of integer codes, each with a scale and a bias. It gives float32, and cannot train."""

    max_norm, scale_grad_by_freq = None, False

    def __init__(self, table: Any, codes: Any, bits: int) -> None:
        nn.Module.__init__(self)
        self.register_buffer("weight", codes)
        self.bits, self.training = bits, table.training
        self.embedding_dim, self.padding_idx = table.weight.shape[1], table.padding_idx
        self._stored_width = -(-self.embedding_dim * bits // 8) * 8 // bits
        self._dtype = torch.float32 if getattr(table, "storage", None) else table.weight.dtype
        for name in "num_embeddings", "mode", "include_last_offset":
            if hasattr(table, name):
                setattr(self, name, getattr(table, name))

    def extra_repr(self) -> str:
        return f"{len(self.weight) - self._blank_row}, {self.embedding_dim}, bits={self.bits}"

    def _is_plain(self, ids: Any) -> bool:
        return torch.compiler.is_compiling()  # A collection then calls `forward`.

    def _has_kernels(self, ids: Any) -> bool:
        return self._stored_width == self.embedding_dim

    def _width(self) -> int:
        return self.embedding_dim

    def _gives_float32(self) -> bool:
        return self._dtype is torch.float32

    def _prepare(self, ids: Any) -> Any:
        if torch.jit.is_tracing() or type(ids) is not torch.Tensor:
            raise TypeError(
                "a quantized table takes plain tensors, and cannot be traced or exported"
            )
        return _lookups.Codes(self.weight, self.bits)

    def _result(self, rows: Any) -> Any:
        return rows.to(self._dtype)

    def _rows(self, weight: Any, ids: Any) -> Any:
        rows = _lookups.look_up([(weight, Request(ids))], (*ids.shape, self._stored_width))
        return functional.pad(rows, (0, self.embedding_dim - self._stored_width))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any) -> Any:
        slots, _ = self._translate(input)
        return self._result(self._rows(self._prepare(slots), slots))


class QuantizedEmbeddingBag(QuantizedEmbedding, Bags):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return self._bags(input, offsets, per_sample_weights)


class QuantizedGrowingEmbedding(Indexed, QuantizedEmbedding):
    """The ids that a growing table held. Any other reads zeros."""

    def __init__(self, table: Growing, codes: Any, bits: int) -> None:
        super().__init__(table, codes, bits)
        self._slots = Slots()
        held = table._slots.state()
        self._slots.load(held | {"counts": self._slots.state()["counts"]})
        codes[0] = 0

    def _take_state(self, state: dict[str, Any]) -> None:
        if state["weight"].dtype is not torch.uint8:
            raise Error(f"'weight' must be uint8, got {state['weight'].dtype}")
        codes = state["weight"].to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._slots.load(state)
        self.weight = on_huge_pages(codes)

    def _translate(self, ids: Any) -> tuple[Any, Any]:
        self._refuse_tracing(ids)
        return self._slots.find(ids)[0], None


class QuantizedGrowingEmbeddingBag(QuantizedGrowingEmbedding, QuantizedEmbeddingBag):
    pass


def quantize(model: Any, bits: int = 8) -> Any:
    """Return a copy of `model` whose tables have 8, 4 or 2-bit rows. `model` stays as it is.

    It takes the tables that `convert` would, and opreg's own. The float rows are not copied.
    """
    if bits not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, got {bits!r}")
    if any(hasattr(param, "_shard") for param in model.parameters()):
        raise Error("a sharded model cannot be quantized: load its checkpoint in one process")
    copies: dict[int, Any] = {}
    codes: dict[tuple[Any, ...], Any] = {}  # Tied tables stay tied.
    for name, table in tables_in(model):
        if not table.weight.is_floating_point() or not table.weight.shape[1]:
            continue
        if isinstance(table, Growing) and getattr(table.forward, "__func__", None) not in _PLAIN:
            continue  # Its own `forward` would be lost.
        key = id(table.weight), table.max_norm, table.max_norm and table.norm_type
        try:
            codes[key] = codes[key] if key in codes else _codes(table, bits)
        except ValueError as error:
            raise ValueError(f"cannot quantize '{name}': {error}") from None
        growing, pools = isinstance(table, Growing), isinstance(table, (Bags, nn.EmbeddingBag))
        fixed = QuantizedEmbeddingBag if pools else QuantizedEmbedding
        indexed = QuantizedGrowingEmbeddingBag if pools else QuantizedGrowingEmbedding
        copies[id(table)] = (indexed if growing else fixed)(table, codes[key], bits)
    tables = [(each, copies[id(each)]) for each in model.modules() if id(each) in copies]
    result = copy.deepcopy(model, copies)
    for table, quantized in tables:
        for hooks in filter(lambda name: name.startswith("_forward_"), vars(table)):
            setattr(quantized, hooks, copy.deepcopy(getattr(table, hooks), copies))
    return result
