"""Building a NetDef one operator at a time."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from opreg._threads import new_lock
from opreg.errors import Error, caller
from opreg.graph.arguments import fill_argument
from opreg.graph.autodiff.backward import differentiate
from opreg.graph.autodiff.pooled import PooledGradient, Unspread
from opreg.graph.autodiff.registry import GradientMap, Losses, gradient_map, seeds_of
from opreg.graph.blobs import (
    Blob,
    BlobReference,
    Blobs,
    GradientSlice,
    ScopedName,
    UniqueNames,
    blob_name,
    scoped_names,
)
from opreg.graph.constants import constant_fill
from opreg.graph.dataflow import access_of, in_order, rename_blobs
from opreg.graph.operators import CreateOperator, DeviceOption
from opreg.graph.python_functions import python_arguments
from opreg.graph.schema import operator_names, schema_of
from opreg.graph.scope import CurrentNameScope
from opreg.graph.tensors import as_tensor_array
from opreg.proto import caffe2_pb2
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

_net_names, _naming = UniqueNames(set()), new_lock()


class _Blobs(NamedTuple):
    defined: set[str]
    read: set[str]
    inputs: set[str]
    outputs: set[str]


class Net:
    """A NetDef under construction. Every operator is a method: `y = net.Relu(x, "y")`.

    Outputs may be names, a count, or left out for one automatic name. The method returns a
    BlobReference, or a tuple of them. An input that nothing has written becomes an external input.
    Workspaces know nets by name, so a name that was used before gets a suffix.
    """

    def __init__(self, name_or_proto: str | NetDef, inplace: bool = False) -> None:
        if isinstance(name_or_proto, NetDef):
            self._net = name_or_proto if inplace else NetDef()
            if not inplace:
                self._net.CopyFrom(name_or_proto)
        else:
            self._net = NetDef(name=name_or_proto)
        with _naming:
            self._net.name = _net_names.take(self._net.name or "net", first_suffix=1)
        self._owns_proto = self._net is not name_or_proto
        self._unspread = Unspread(self._net, {})
        self._known: _Blobs | None = None
        self._unique = UniqueNames(set())
        self._attributes: dict[str, list[Any]] = defaultdict(list)
        # The lines that added operators, by their types and outputs, since positions may change.
        self._lines: dict[tuple[str, ...], list[str]] = defaultdict(list)

    def __str__(self) -> str:
        return self._net.name

    def Name(self) -> str:
        return self._net.name

    def Proto(self) -> NetDef:
        """Return the NetDef itself, which the caller may change.

        The net must therefore read it again before it next adds an operator.
        """
        self._unspread.spread_rest()
        self._known = None
        return self._net

    # Blobs

    def _blobs(self) -> _Blobs:
        if self._known is None:
            inputs = set(self._net.external_input)
            defined = inputs.union(*(op.output for op in self._net.op))
            read = {x for op in self._net.op for x in op.input}
            self._known = _Blobs(defined, read, inputs, set(self._net.external_output))
            self._unique.taken |= defined
        return self._known

    def _define(self, names: Iterable[str]) -> None:
        for name in names:
            self._blobs().defined.add(name)
            self._unique.taken.add(name)

    def BlobIsDefined(self, blob: Blob) -> bool:
        """Whether an operator writes the blob, or it is an external input."""
        return blob_name(blob) in self._blobs().defined

    def UsedBlobNames(self) -> set[str]:
        """Return every blob that the net declares, reads or writes."""
        access, known = in_order(map(access_of, self._net.op)), self._blobs()
        return {*known.defined, *known.outputs, *access.reads, *access.writes}

    def UsesBlob(self, blob: Blob) -> bool:
        return self.is_external_input(blob) or blob_name(blob) in self._blobs().read

    def readers_of(self, blob: Blob) -> list[OperatorDef]:
        name = blob_name(blob)
        return [op for op in self._net.op if name in access_of(op).reads]

    def GetBlobRef(self, blob_name: Blob) -> BlobReference:
        if not self.BlobIsDefined(blob_name):
            raise KeyError(f"net '{self}' does not define the blob {blob_name!r}")
        return BlobReference(blob_name, self)

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        """Return a blob with an unused name."""
        self._blobs()
        return BlobReference(self._unique.take(prefix), self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """Return a name that is unused in the current name scope."""
        suffix = "" if output_id is None else f":{output_id}"
        blob = self.NextScopedBlob(f"{self}/{prefix}{suffix}" if prefix else f"{self}_blob")
        return str(blob).removeprefix(CurrentNameScope())

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    def is_external_input(self, blob: Blob) -> bool:
        return blob_name(blob) in self._blobs().inputs

    def AddExternalInput(self, *inputs: Blob) -> Any:
        """Declare inputs, and return a reference to the one, or a list."""
        names = [blob_name(blob) for blob in inputs]
        for name in names:
            if not self.is_external_input(name):
                self._net.external_input.append(name)
                self._blobs().inputs.add(name)
                self._define([name])
        references = [BlobReference(name, self) for name in names]
        return references[0] if len(references) == 1 else references

    def AddScopedExternalInputs(self, *inputs: Blob) -> list[BlobReference]:
        return [self.AddExternalInput(ScopedName(blob)) for blob in inputs]

    def AddExternalOutput(self, *outputs: Blob) -> None:
        """Declare blobs as the net's outputs."""
        declared = self._blobs().outputs
        for name in map(blob_name, outputs):
            if not self.BlobIsDefined(name):
                raise Error(f"'{name}' cannot be an output of net '{self}': nothing writes it")
            if name not in declared:
                self._unspread.spread(name)
                self._net.external_output.append(name)
                declared.add(name)

    def AddScopedExternalOutputs(self, *outputs: Blob) -> None:
        self.AddExternalOutput(*map(ScopedName, outputs))

    AddExternalInputs = AddExternalInput
    AddExternalOutputs = AddExternalOutput

    # Operators

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"a Net has no attribute '{op_type}'")
        try:
            schema_of(op_type)
        except Error as error:
            raise AttributeError(str(error)) from None
        return functools.partial(self.add_operator, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *operator_names()})

    def add_operator(
        self, op_type: str, /, inputs: Blobs, outputs: Blobs | int = None, **args: Any
    ) -> Any:
        """Do what `net.OpType(inputs, outputs, **args)` does."""
        if outputs is None:
            outputs = self.NextName(op_type)
        elif isinstance(outputs, int):
            outputs = [self.NextName(op_type, j) for j in range(outputs)]
        op = CreateOperator(op_type, inputs, outputs, **args)
        self.extend([op])
        references = tuple(BlobReference(name, self) for name in op.output)
        return references[0] if len(references) == 1 else references or None

    def extend(self, ops: Iterable[OperatorDef]) -> None:
        """Append operators."""
        known, (frame, _) = self._blobs(), caller()
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_code.co_name}"
        for op in ops:
            self._lines[(op.type, *op.output)].append(line)
            access = access_of(op)
            self._unspread.before_adding(access)
            for name in op.input:
                if name and name not in known.defined:
                    self.AddExternalInput(name)
            known.read.update(op.input)
            self._net.op.append(op)
            self._define(access.overwrites.union(op.output))

    def Const(self, array: Any, blob_out: Blobs = None, dtype: Any = None) -> BlobReference:
        """Add a fill with these values. As in Caffe2, float64 becomes float32 unless asked for."""
        values = as_tensor_array(array, dtype)
        if dtype is None and values.dtype == np.float64:
            values = values.astype(np.float32)
        (name,) = scoped_names(blob_out or self.NextName("Const"))
        self.extend([constant_fill(name, values)])
        return BlobReference(name, self)

    def Python(self, f: Any, grad_f: Any = None, **options: Any) -> Callable[..., Any]:
        """Return a method that adds an operator which calls `f(inputs, outputs)`.

        See `python_arguments` for the options.
        """
        args = python_arguments(f, grad_f, **options)
        return functools.partial(self.add_operator, "Python", **args)

    def AddGradientOperators(self, ys: Losses, skip: int = 0) -> GradientMap:
        """Append the backward pass, and return a map from each blob to its gradient.

        `ys` lists the losses, or maps blobs to the blobs that hold their gradients. The first
        `skip` operators are not differentiated. A gradient is a BlobReference named `x_grad`, or
        a GradientSlice if it is sparse. A value that it needs and that the net overwrites is
        copied first.
        """
        forward, seeds, used = self.Proto().op[skip:], seeds_of(ys), self.UsedBlobNames()
        # Whoever holds the NetDef of a net that was made in place may run it without asking.
        backward = differentiate(forward, seeds, None, used, keep_pooled=self._owns_proto)
        if backward.saves:
            rebuilt = NetDef(op=backward.forward)
            del self._net.op[skip:]
            self.Proto().op.extend(rebuilt.op)
        self.extend(backward.ops)
        self._define(backward.pooled)
        self._blobs().read.update(*(each.spread.input for each in backward.pooled.values()))
        self._unspread = Unspread(self._net, backward.pooled)
        gradients = gradient_map(backward)
        self.add_attribute("backward_passes", (seeds, dict(gradients)))  # For `parallelize`.
        return gradients

    def take_pooled_gradient(self, grad: GradientSlice) -> PooledGradient | None:
        """Return a lookup's gradient in the form that a fused update reads, and leave it unspread.

        Returns None if `grad` has another source, if its parts have since been overwritten, or if
        it has been spread: for an operator that reads its values, or for a call of `Proto`.
        """
        return self._unspread.take(grad)

    def written_after_gradients(self) -> set[str]:
        """Return the blobs that the operators after the backward pass write."""
        later = takewhile(lambda op: not op.is_gradient_op, reversed(self._net.op))
        return {y for op in later for y in op.output}

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """Return the same gradient with each index once, its rows combined by "sum" or "mean".

        Rows of half precision are combined in float32, and stay so.
        """
        if aggregator not in ("sum", "mean"):
            raise Error(f"duplicates are combined by 'sum' or 'mean', got {aggregator!r}")
        indices, values = map(BlobReference, g)

        def blob(role: str) -> BlobReference:
            return self.NextBlob(f"{values}_{role}")

        rows, positions = self.Unique(indices, [blob("rows"), blob("positions")])
        merged = self.SparseToDense([positions, values, rows], blob("merged"), widen=1)
        if aggregator == "mean":
            ones = self.ConstantFill(values, blob("ones"), value=1.0, like_input=1)
            counts = self.SparseToDense([positions, ones, rows], blob("counts"), widen=1)
            self.Div([merged, counts], merged)
        return GradientSlice(rows, merged)

    # Whole nets

    def AppendNet(self, net: Net, device_option: caffe2_pb2.DeviceOption | None = None) -> Net:
        """Add the operators of `net`, on `device_option` if that is given."""
        other = NetDef()
        other.CopyFrom(net.Proto())
        if device_option is not None:
            for op in other.op:
                op.device_option.CopyFrom(device_option)
        self.AddExternalInput(*(x for x in other.external_input if not self.BlobIsDefined(x)))
        self.extend(other.op)
        self.AddExternalOutput(*other.external_output)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Iterable[int] | None = None,
    ) -> Net:
        """Return a copy, with blobs renamed, and with only the operators at those positions."""
        renamed = {blob_name(old): blob_name(new) for old, new in (blob_remap or {}).items()}
        proto = NetDef()
        proto.CopyFrom(self.Proto())
        proto.name = name
        if op_id_mask is not None:
            del proto.op[:]
            proto.op.extend(self._net.op[i] for i in op_id_mask)
        rename_blobs(proto, renamed)
        return Net(proto)

    def reroute_tensor(
        self, tensor: Blob, new_producer: OperatorDef, can_modify: Iterable[OperatorDef] = ()
    ) -> None:
        """Insert an operator. Those in `can_modify` read its first output in place of `tensor`."""
        name, ops, readers = blob_name(tensor), self.Proto().op, list(can_modify)
        places = [i for i, op in enumerate(ops) if name in op.input and op in readers]
        if not places:
            raise Error(f"none of the operators in can_modify reads '{name}' in net '{self}'")
        for i in places:
            ops[i].input[:] = [new_producer.output[0] if x == name else x for x in ops[i].input]
        ops.insert(places[0], new_producer)
        self.AddExternalInput(*(x for x in new_producer.input if x and not self.BlobIsDefined(x)))

    def PopulateProtoWithFileName(self) -> None:
        """Name each operator after the line that added it, as `file:line:function`."""
        lines = {key: iter(each) for key, each in self._lines.items()}
        for op in self.Proto().op:
            if line := next(lines.get((op.type, *op.output), iter(())), None):
                op.name = line

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        fill_argument(self._net.arg.add(), arg_name, arg_value)

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        self._net.device_option.CopyFrom(DeviceOption(caffe2_pb2.PROTO_CUDA, gpu_id))

    def set_rand_seed(
        self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False
    ) -> None:
        """Seed every operator that the net has now: by its position, by its outputs, or alike."""
        if sequence_seed and seed_on_op_def:
            raise Error("seed_on_op_def=True needs sequence_seed=False")
        for position, op in enumerate(self._net.op):
            offset = position if sequence_seed else 0
            if seed_on_op_def:
                offset = zlib.crc32(" ".join([op.type, *op.output]).encode())
            op.device_option.random_seed = (seed + offset) % 2**32

    def add_attribute(self, name: str, obj: Any) -> None:
        self._attributes[name].append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        return self._attributes.get(name, [])
