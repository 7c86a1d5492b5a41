"""Matrix products."""

import string

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import is_float
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, lowering, rename

rename("MatMul", to="BatchMatMul", broadcast=1, scalar_dot=1)
rename("Det", to="BatchDeterminant")


@lowering("Gemm", since=7)
def gemm(g: Builder, n: Node) -> Value:
    (a, b, c), alpha, beta = n.inputs, n["alpha"], n["beta"]
    c, plain = c if beta else None, alpha == 1 and (beta == 1 or c is None)
    is_matrix = a.rank == 2 or n.schema.since_version < 29
    integers = a.dtype if a.dtype is not None and not is_float(a.dtype) else None
    if n["transA"] or integers is not None:
        trans_a = n["transA"] and (is_matrix or n.rank() > 1)
        y = g.BatchMatMul(a, b, trans_a=trans_a, trans_b=n["transB"], broadcast=1)
    else:
        layer, axis = "FC" if n["transB"] else "FCTransposed", None if is_matrix else -1
        width = b.shape[0 if n["transB"] else 1] if b.rank == 2 else None
        if c and plain and width is not None and c.shape == (width,):
            return g.call(layer, a, b, c, axis=axis)
        y = g.call(layer, a, b, axis=axis)
    if plain:
        return y + c if c else y
    if integers is not None:
        y, c = g.cast(y, float), c and g.cast(c, float)
    y = g.Scale(y, scale=alpha)
    y = y + g.Scale(c, scale=beta) if c else y
    return y if integers is None else g.cast(y, integers)


# Einsum. A term lists an operand's labels, with the axes of an ellipsis as negative numbers.

Term = list[int]


def _labels(text: str, ellipsis: int) -> Term:
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise Error(f"'{text}' is not a term of an equation")
    return [*map(ord, before), *(range(-ellipsis, 0) if dots else ()), *map(ord, after)]


def _parse(n: Node) -> tuple[list[Term], Term]:
    left, arrow, right = n["equation"].replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(n.inputs):
        raise Error(f"the equation has {len(texts)} terms for {len(n.inputs)} inputs")
    spare = [n.rank(i) - len(text) + 3 if "..." in text else 0 for i, text in enumerate(texts)]
    terms = list(map(_labels, texts, spare))
    used = [label for term in terms for label in term]
    if not arrow:
        return terms, sorted({label for label in used if label < 0 or used.count(label) == 1})
    result = _labels(right, max(spare))
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise Error(f"the labels of the result '{right}' must be distinct, and among the inputs'")
    return terms, result


def _arranged(g: Builder, x: Value, term: Term, order: Term) -> Value:
    return x if term == order else g.Transpose(x, axes=[term.index(label) for label in order])


def _simplified(g: Builder, x: Value, term: Term, needed: Term) -> tuple[Value, Term]:
    """Take the diagonals of repeated labels, and sum over those that are not needed."""
    repeats = [j for j, label in enumerate(term) if term.index(label) < j]
    for j in repeats:
        i, size = term.index(term[j]), g.dim(x, j)
        diagonal = g.EQ(g.arange(size, len(term) - i - 1), g.arange(size, len(term) - j - 1))
        x = g.Where(diagonal, x, g.scalar(0, x))
    summed = [j for j, label in enumerate(term) if j in repeats or label not in needed]
    if summed:
        x = g.ReduceSum(x, axes=summed, keepdims=0)
    return x, [label for j, label in enumerate(term) if j not in summed]


def _contracted(
    g: Builder, a: Value, a_term: Term, b: Value, b_term: Term, needed: Term
) -> tuple[Value, Term]:
    batch = [label for label in a_term if label in b_term and label in needed]
    inner = [label for label in a_term if label in b_term and label not in needed]
    rows = [label for label in a_term if label not in b_term]
    columns = [label for label in b_term if label not in a_term]

    def as_matrices(x: Value, term: Term, outer: Term) -> tuple[Value, Value]:
        x = _arranged(g, x, term, batch + outer + inner)
        split = len(batch) + len(outer)
        sizes = g.dims(x, len(batch), split)
        counts = (g.ReduceProd(each) for each in (sizes, g.dims(x, split)))
        return g.reshape(x, g.dims(x, 0, len(batch)), *counts), sizes

    a, row_sizes = as_matrices(a, a_term, rows)
    b, column_sizes = as_matrices(b, b_term, columns)
    y = g.BatchMatMul(a, b, trans_b=1, broadcast=1)
    return g.reshape(y, g.dims(y, 0, len(batch)), row_sizes, column_sizes), batch + rows + columns


@lowering("Einsum")
def einsum(g: Builder, n: Node) -> Value:
    """Contract the operands from left to right, each pair by one batched matrix product."""
    terms, result = _parse(n)

    def wanted_by(others: list[Term]) -> Term:
        return result + [label for term in others for label in term]

    y, y_term = _simplified(g, n.inputs[0], terms[0], wanted_by(terms[1:]))
    for i in range(1, len(terms)):
        later = wanted_by(terms[i + 1 :])
        x, term = _simplified(g, n.inputs[i], terms[i], later + y_term)
        y, y_term = _contracted(g, y, y_term, x, term, later)
    return _arranged(g, y, y_term, result)
