"""Schemas as text: `help()`, type stubs and the catalogue."""

import itertools
import keyword
import textwrap
from collections.abc import Iterable

from opreg.graph.autodiff.table import is_differentiable
from opreg.graph.schema import ANY_TYPE, Parameter, Port, Schema
from opreg.graph.tensors import DTYPE_NAMES, OBJECT

NOTATION = (
    "In a formula, `p` is the parameter, `g` its gradient, and `t` the number of the step. `mean` "
    "is over one row, and a norm is over the rows that the step touches. Where `lr` is added, an "
    "operator descends with a negative rate; the builders take a positive one, and negate it."
)

_GROUPS = {
    "floats": {"float16", "bfloat16", "float32", "float64"},
    "integers": {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_ANNOTATIONS = {
    "int": "int",
    "float": "float",
    "string": "str | bytes",
    "ints": "Sequence[int]",
    "floats": "ArrayLike",
    "strings": "Sequence[str | bytes]",
}


def _types(port: Port, ports: tuple[Port, ...]) -> str:
    if port.like >= 0 and ports[port.like] is not port:
        return f"like {ports[port.like].name}"
    if set(port.data_types) >= set(ANY_TYPE) - {OBJECT}:
        return "any type"
    names = [
        "opaque" if t == OBJECT else DTYPE_NAMES[t].replace("object", "string")
        for t in port.data_types
    ]
    for group, members in _GROUPS.items():
        if members <= set(names):
            names = [*(name for name in names if name not in members), group]
    return ", ".join(sorted(names))


def _port_name(port: Port) -> str:
    return port.name + {"one": "", "optional": "?", "many": "..."}[port.arity]


def _default(parameter: Parameter) -> str:
    if parameter.required:
        return ", required"
    return "" if parameter.default is None else f" = {parameter.default!r}"


def signature(schema: Schema) -> str:
    inputs, outputs = (
        ", ".join(map(_port_name, ports)) for ports in (schema.inputs, schema.outputs)
    )
    return f"{schema.name}({inputs}) -> ({outputs})"


def summary(schema: Schema) -> str:
    """Return the first sentence of the documentation."""
    return " ".join(schema.doc.split()).split(". ")[0].rstrip(".") + "."


def _entries(schema: Schema) -> list[tuple[str, str, str, str]]:
    """Return the role, name, type and documentation of each input, output and argument."""
    return [
        *(("input", _port_name(x), _types(x, schema.inputs), x.doc) for x in schema.inputs),
        *(("output", _port_name(y), "", y.doc) for y in schema.outputs),
        *(("argument", p.name, p.type + _default(p), p.doc) for p in schema.parameters.values()),
    ]


def _notes(schema: Schema) -> str:
    notes = [
        f"{schema.outputs[j].name} {'must' if must else 'may'} overwrite {schema.inputs[i].name}."
        for i, j, must in schema.in_place
    ]
    if schema.gradient.kind == "recipe":
        notes.append(f"Its gradient is {schema.gradient.type}.")
    elif schema.gradient.kind == "zero":
        notes.append("Gradients stop here.")
    else:
        notes.append("Differentiable." if is_differentiable(schema.name) else "Not differentiable.")
    return " ".join(notes)


def _filled(paragraph: str) -> str:
    """Wrap a paragraph, unless it is indented, as a formula is."""
    return paragraph if paragraph.startswith(" ") else textwrap.fill(paragraph, 96)


def help_text(schema: Schema) -> str:
    parts = [signature(schema), *map(_filled, schema.doc.split("\n\n"))]
    for role, entries in itertools.groupby(_entries(schema), key=lambda entry: entry[0]):
        lines = (
            f"{name}{f' ({kind})' if kind else ''}: {doc}".rstrip(": ")
            for _, name, kind, doc in entries
        )
        wrapped = (
            textwrap.fill(line, 96, initial_indent="  ", subsequent_indent="      ")
            for line in lines
        )
        parts.append("\n".join([f"{role.capitalize()}s:", *wrapped]))
    return "\n\n".join([*filter(None, parts), textwrap.fill(_notes(schema), 96)])


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _section(schema: Schema) -> list[str]:
    rows = [
        f"| {role} | `{name}` | {_cell(kind)} | {_cell(doc)} |"
        for role, name, kind, doc in _entries(schema)
    ]
    first, *more = schema.doc.split("\n\n")
    table = "\n".join(["| | Name | Type | |", "|---|---|---|---|", *rows])
    return [f"## {schema.name}", f"{first} {_notes(schema)}", *more, table]


def _is_fused(schema: Schema) -> bool:
    return "update_rule" in schema.traits and any(x.name == "lengths" for x in schema.inputs)


def _fused_forms(fused: list[Schema]) -> list[str]:
    """Describe the first rule's, and list the others', which differ as their sparse forms do."""
    sparse = {each.name: each.traits["rule_forms"].split(",")[1] for each in fused}
    endings: dict[str, list[str]] = {}
    for name, stem in sparse.items():
        endings.setdefault(name.removeprefix(stem), []).append(stem)
    rows = [f"| `{ending}` | {', '.join(stems)} |" for ending, stems in endings.items()]
    shown = [each for each in fused if sparse[each.name] == sparse[fused[0].name]]
    return [
        "## Fused forms",
        "A sparse update's name, with one of these endings, takes the gradient of a lookup's "
        "output: one row for each bag, with the lookup's `lengths` and any `weights`. It has the "
        "sparse form's states and arguments. Those that end in Approx are exact.",
        "\n".join(["| Ending | Follows |", "|---|---|", *rows]),
        "\n".join(f"    {signature(each)}" for each in shown),
    ]


def _by_family(schemas: Iterable[Schema]) -> dict[str, list[Schema]]:
    ordered = sorted(schemas, key=lambda schema: (schema.family, schema.name))
    return {family: list(group) for family, group in itertools.groupby(ordered, lambda x: x.family)}


def _family_page(family: str, members: list[Schema]) -> str:
    parts = [f"# The {family} family"]
    if any("update_rule" in each.traits for each in members):
        parts.append(NOTATION)
    parts += [part for each in members if not _is_fused(each) for part in _section(each)]
    fused = list(filter(_is_fused, members))
    return "\n\n".join(parts + (_fused_forms(fused) if fused else [])) + "\n"


def markdown(schemas: Iterable[Schema]) -> str:
    return "\n".join(_family_page(*each) for each in _by_family(schemas).items())


def pages(schemas: Iterable[Schema]) -> dict[str, str]:
    """Return the catalogue, as a page for each family and an index."""
    families = _by_family(schemas)
    index = [
        "# Operators",
        "These pages are generated from the declarations. `opreg ops NAME` prints the same for one "
        "operator. A name that ends in `?` is optional, and `...` stands for several.",
    ]
    for family, members in families.items():
        names = [each.name for each in members if not _is_fused(each)]
        index += [f"## [{family}]({family}.md)", textwrap.fill(", ".join(names), 100)]
    texts = {f"{family}.md": _family_page(family, members) for family, members in families.items()}
    return {"index.md": "\n\n".join(index) + "\n", **texts}


def _stub(schema: Schema) -> str:
    def usable(name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name) and name != "outputs"

    args = [p for p in schema.parameters.values() if usable(p.name)]
    taken = {p.name for p in args} | {"outputs"}
    names = [x.name + "_" * (x.name in taken or not usable(x.name)) for x in schema.inputs]
    if any(x.arity == "many" for x in schema.inputs):
        inputs = ["*operands: Operand"]
    else:
        defaults = [" | None = None" if x.arity == "optional" else "" for x in schema.inputs]
        inputs = [
            f"{name}: Operand{default}" for name, default in zip(names, defaults, strict=True)
        ]
        inputs += ["/", "*"] if inputs else ["*"]
    keywords = [
        f"{p.name}: {_ANNOTATIONS.get(p.type, 'Any')}{'' if p.required else ' = ...'}" for p in args
    ]
    listed = ", ".join([*inputs, *keywords, "outputs: int = ...", "**others: Any"])
    return f"def {schema.name}({listed}) -> Any: {summary(schema)!r}"


def type_stubs(schemas: Iterable[Schema]) -> str:
    """Return the text of opreg/ops.pyi."""
    head = [
        "# Generated from the declarations by `make generated`.",
        "from collections.abc import Callable, Sequence",
        "from typing import Any, TypeAlias",
        "from numpy.typing import ArrayLike",
        "from opreg.runtime.eager import Traced",
        "Operand: TypeAlias = ArrayLike | Traced",
        "def __getattr__(name: str) -> Callable[..., Any]: ...",
    ]
    return "\n".join([*head, *map(_stub, schemas)]) + "\n"
