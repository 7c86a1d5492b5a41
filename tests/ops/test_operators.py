"""Every operator of opreg's own goes through the checking kit."""

import os
import subprocess
import sys

import pytest

from opreg.graph.autodiff import table
from opreg.graph.schema import operator_names, schema_of
from opreg.testing import check_operator
from opreg.testing.records import built_in_families, recorded_operators

BUILT_IN = [name for name in operator_names() if schema_of(name).family in built_in_families()]
RECORDED = [name for name in recorded_operators() if name in BUILT_IN]


@pytest.mark.parametrize("name", RECORDED, ids=lambda name: f"{schema_of(name).family}-{name}")
def test_record(name):
    examples = int(os.environ.get("OPREG_EXAMPLES", 6))
    assert check_operator(name, examples, seed=int(os.environ.get("OPREG_SEED", 0))) > 0


def test_every_operator_has_a_record():
    # In a process of its own, since other tests register operators that have none.
    code = "from opreg.testing.records import *; print(unrecorded_operators())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_operator_has_exactly_one_kind_of_gradient():
    table.load_builtin_rules()

    def is_settled(name):
        kind = schema_of(name).gradient.kind
        if kind == "rule":
            return table.is_differentiable(name)
        return name not in table.rules and (kind == "recipe" or name not in table.decompositions)

    assert [name for name in BUILT_IN if not is_settled(name)] == []


def test_every_operator_is_documented():
    def is_documented(schema):
        parts = [schema, *schema.inputs, *schema.outputs, *schema.parameters.values()]
        return all(part.doc for part in parts)

    assert [name for name in BUILT_IN if not is_documented(schema_of(name))] == []
