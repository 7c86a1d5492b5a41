"""Walking ONNX's graphs and function bodies, and lowering each node by the table."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import is_float
from opreg.onnx.importer import lowerings  # noqa: F401
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, entry_for, extension_schema, takes_halves
from opreg.onnx.importer.value_types import infer, learn, learn_declared, read_type, type_proto
from opreg.onnx.tensors import Unsupported, read_tensor
from opreg.proto.caffe2_pb2 import OperatorDef

# Functions may call themselves, or each other so often that a small file never stops expanding.
MAX_DEPTH = 48
MAX_NODES = 1_000_000

Attributes = Mapping[str, AttributeProto]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@functools.cache
def _schema(op_type: str, opset: int, domain: str) -> OpSchema | None:
    _, newest = onnx.defs.C.schema_version_map().get(domain, (0, opset))
    if opset > newest:  # ONNX would give an earlier version, which may mean something else.
        raise Error(f"the model's opset is {opset}, but the onnx package knows only up to {newest}")
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return extension_schema(domain, op_type)


@functools.cache
def _defaults(schema: OpSchema) -> Attributes:
    declared = schema.attributes.items()
    return {name: each.default_value for name, each in declared if each.default_value.type}


def _check(schema: OpSchema, node: NodeProto) -> None:
    """Check all that lowerings take for granted."""
    for what, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            limit = f"at least {least}" if len(names) < least else f"at most {most}"
            raise Error(f"the number of {what} must be {limit}, got {len(names)}")
    formals = schema.inputs
    for i, name in enumerate(node.input):
        formal = formals[min(i, len(formals) - 1)]
        if not name and formal.option != OpSchema.FormalParameterOption.Optional:
            raise Error(f"the input '{formal.name}' is required")
    given, declared = {each.name: each for each in node.attribute}, schema.attributes
    for name, attribute in given.items():
        if name not in declared:
            raise Error(f"version {schema.since_version} has no attribute '{name}'")
        if attribute.type != int(declared[name].type):
            raise Error(f"the attribute '{name}' must be of type {declared[name].type.name}")
    for name, each in declared.items():
        if each.required and name not in given:
            raise Error(f"the attribute '{name}' is required")


def _function_body(
    schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Value | None]
) -> FunctionProto | None:
    def nearest(versions: list[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        version = nearest(schema.context_dependent_function_opset_versions)
        types = [type_proto(value).SerializeToString() for value in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
            raise Error(str(error)) from None
        function = FunctionProto.FromString(body)
        if not function.node:
            raise Unsupported("ONNX has no function body for these inputs and attributes")
        return function
    if schema.has_function:
        version = nearest(schema.function_opset_versions)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    return None


@dataclass
class Import:
    """What all the scopes of one model share."""

    folder: Path | None
    functions: dict[tuple[str, str, str], FunctionProto]
    g: Builder = field(default_factory=Builder)
    unsupported: dict[str, None] = field(default_factory=dict)
    nodes: int = 0

    def count(self, nodes: int) -> int:
        if nodes > MAX_NODES:
            raise Error(f"the model expands to more than {MAX_NODES} nodes, which is the limit")
        return nodes

    def check_size(self, graph: GraphProto) -> None:
        """Refuse at once what the model's functions would take minutes to expand."""

        @functools.cache
        def called(key: tuple[str, str, str], depth: int) -> int:
            return size(self.functions[key].node, depth + 1) if key in self.functions else 0

        def size(nodes: Iterable[NodeProto], depth: int) -> int:
            total = 0
            for node in nodes if depth <= MAX_DEPTH else ():
                total += 1 + called((_domain(node.domain), node.op_type, node.overload), depth)
                total += sum(size(each.g.node, depth + 1) for each in node.attribute)
            return self.count(total)

        size(graph.node, 0)


@dataclass
class Subgraph:
    """A graph attribute. Each call adds its operators, for the given inputs."""

    scope: Scope
    graph: GraphProto

    def __call__(self, *inputs: Value) -> list[Value]:
        if len(inputs) != len(self.graph.input):
            raise Error(f"the graph must have {len(inputs)} inputs, got {len(self.graph.input)}")
        scope = replace(self.scope, values=self.scope.values.new_child(), is_main=False)
        scope.add_initializers(self.graph)
        for declared, value in zip(self.graph.input, inputs, strict=True):
            learn_declared(value, declared.type)
            scope.values[declared.name] = value
        return list(map(scope.shared.g.widened, scope.lower_graph(self.graph)))


@dataclass
class Scope:
    """The names that the nodes of one graph or function body can see."""

    shared: Import
    opsets: dict[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Attributes = field(default_factory=dict)  # Of the call to this function.
    is_main: bool = False
    depth: int = 0

    def add_initializers(self, graph: GraphProto) -> None:
        named = [(each.name, each) for each in graph.initializer]
        for name, tensor in named + [(each.values.name, each) for each in graph.sparse_initializer]:
            value = self.values[name] = Value(self.shared.g, hint=name)
            try:
                array = read_tensor(tensor, self.shared.folder)
            except Unsupported as reason:
                self.shared.unsupported[str(reason)] = None
                continue
            value.hold(array).is_weight = is_float(array.dtype)
            # What may be built into arguments has no name to be fed by.
            value.name = name if self.is_main and value.known is None else ""

    def lookup(self, name: str) -> Value:
        if name not in self.values:
            raise Error(f"'{name}' is read, but is not an input, a weight or an earlier output")
        return self.values[name]

    def lower_graph(self, graph: GraphProto) -> list[Value]:
        declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        g = self.shared.g
        outer = g.origin
        for node in graph.node:
            g.origin = OperatorDef(name=node.name) if node.name else outer
            if self.is_main:
                g.hint = next(filter(None, node.output), node.op_type)
            for name, value in self._lower_node(node, declared):
                if self.is_main:
                    if name in self.values:
                        raise Error(f"the model defines '{name}' more than once")
                    value.name = value.name or name
                self.values[name] = value
        g.origin = outer
        return [self.lookup(each.name) for each in graph.output]

    def _lower_node(
        self, node: NodeProto, declared: Mapping[str, onnx.TypeProto]
    ) -> list[tuple[str, Value]]:
        """Return the outputs. If the node is unsupported, note that and go on to find the rest."""
        label = ".".join(filter(None, (_domain(node.domain), node.op_type)))
        try:
            results = self._results(self._resolved(node))
            outputs = []
            for j, name in enumerate(node.output):
                if not name:
                    continue
                if j >= len(results) or (value := results[j]) is None:
                    raise Unsupported(f"output {j}")
                if name in declared and (value.dtype is None or value.shape is None):
                    learn_declared(value, declared[name])
                outputs.append((name, value))
            return outputs
        except Unsupported as reason:
            # Unknown types and ranks are only to be expected after something unsupported.
            if not (self.shared.unsupported and "unknown" in str(reason)):
                self.shared.unsupported[f"{label} ({reason})" if str(reason) else label] = None
            return [(name, Value(self.shared.g)) for name in node.output if name]
        except Error as error:
            if self.depth > 1:  # The outermost nodes are enough to find the place by.
                raise
            place = f"node '{node.name}'" if node.name else f"computing {list(node.output)}"
            raise Error(f"{label} ({place}): {error}") from None

    def _resolved(self, node: NodeProto) -> NodeProto:
        """Replace references to the attributes of the enclosing function, and to absent inputs."""
        absent = [name for name in node.input if name and self.values.get(name, node) is None]
        if not absent and not any(each.ref_attr_name for each in node.attribute):
            return node
        resolved = NodeProto()
        resolved.CopyFrom(node)
        resolved.input[:] = ["" if name in absent else name for name in node.input]
        del resolved.attribute[:]
        for each in node.attribute:
            source = self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            if source is not None:
                resolved.attribute.append(source)
                resolved.attribute[-1].name = each.name
        return resolved

    def _results(self, node: NodeProto) -> Sequence[Value | None]:
        self.shared.nodes = self.shared.count(self.shared.nodes + 1)
        domain = _domain(node.domain)
        inputs = [self.lookup(name) if name else None for name in node.input]
        given = {each.name: each for each in node.attribute}
        if local := self.shared.functions.get((domain, node.op_type, node.overload)):
            defaults = {each.name: each for each in local.attribute_proto}
            return self._inline(local, inputs, defaults | given)
        opset = self.opsets.get(domain, 0)
        if (schema := _schema(node.op_type, opset, domain)) is None:
            raise Unsupported
        _check(schema, node)
        # Without every type, inference could not tell that the result is a half.
        if not takes_halves(schema) or any(x and x.dtype is None for x in inputs):
            inputs = [x and self.shared.g.widened(x) for x in inputs]
        attributes = {**_defaults(schema), **given}
        results = None
        if entry := entry_for(schema):
            padded = inputs + [None] * (min(len(schema.inputs), schema.max_input) - len(inputs))
            if schema.max_input > len(schema.inputs):  # Variadic, and perhaps with none.
                padded = inputs
            values = {name: self._attribute(each) for name, each in attributes.items()}
            results = entry.lower(self.shared.g, Node(schema, padded, list(node.output), values))
        if results is None:
            if (body := _function_body(schema, opset, node, inputs)) is None:
                newest = _schema(node.op_type, onnx.defs.onnx_opset_version(), domain)
                is_old = newest is not None and entry_for(newest) is not None
                raise Unsupported(f"opset {opset}" if is_old else "")
            results = self._inline(body, inputs, attributes)
        results = [results] if isinstance(results, Value) else results
        # Lowerings that take graphs know their own types, and constants have theirs.
        if any(each.type == AttributeProto.GRAPH for each in given.values()):
            return results
        if any(value and value.array is None for value in results):
            inferred = infer(schema, node, inputs)
            for name, value in zip(node.output, results, strict=False):
                if value and name in inferred and inferred[name].HasField("tensor_type"):
                    learn(value, *read_type(inferred[name]))
        return results

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return read_tensor(value, self.shared.folder)
        if attribute.type == AttributeProto.GRAPH:
            return Subgraph(replace(self, depth=self._deeper()), value)
        if attribute.type == AttributeProto.STRING:
            return value.decode(errors="replace")
        if attribute.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in value]
        return value

    def _deeper(self) -> int:
        if self.depth >= MAX_DEPTH:
            raise Error(f"functions and graphs nest more than {MAX_DEPTH} deep, which is the limit")
        return self.depth + 1

    def _inline(
        self, function: FunctionProto, inputs: Sequence[Value | None], attributes: Attributes
    ) -> list[Value | None]:
        values: dict[str, Any] = dict.fromkeys(function.input)  # None where one is left out.
        values.update(zip(function.input, inputs, strict=False))
        opsets = self.opsets | opsets_of(function.opset_import)
        scope = Scope(self.shared, opsets, ChainMap(values), attributes, depth=self._deeper())
        for node in function.node:
            scope.values.update(scope._lower_node(node, {}))
        return [scope.values.get(name) for name in function.output]
