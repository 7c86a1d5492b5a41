"""An update rule, as its C++ declaration describes it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opreg.errors import Error
from opreg.graph.schema import schema_of

# The arguments that every rule's operators take, and that the policy or the caller sets.
_COMMON = {"loss_scale", "stochastic_rounding", "weight_decay", "widen_state"}


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    doc: str
    dense: str
    sparse: str
    fused: Mapping[str, str]  # By how the lookup pools: "sum", "mean" or "weighted_sum".
    # In the operators' order: "element", "pair", "row", "row_count" or "tensor", by port.
    states: Mapping[str, str]
    defaults: Mapping[str, Any]  # Of the rule's own arguments.
    weight_decay: float  # Its default.
    sign: int  # Of the rate that descends.
    rate_port: str
    needs_float32_state: bool


@functools.cache
def rule_of(name: str) -> Rule:
    """Return the rule that an operator is a form of."""
    traits = schema_of(name).traits
    if "update_rule" not in traits:
        raise Error(f"{name} is not an update rule, which is declared with `Optimizer` in C++")
    dense, sparse, *fused = traits["rule_forms"].split(",")
    schema = schema_of(traits["update_rule"])
    ports = [port.name for port in schema.inputs]
    arguments = {name: each.default for name, each in schema.parameters.items()}
    rate_port = "lr" if "lr" in ports else next(port for port in ports if port in arguments)
    return Rule(
        name=schema.name,
        doc=schema.doc,
        dense=dense,
        sparse=sparse,
        fused={
            key: op for key, op in zip(("sum", "mean", "weighted_sum"), fused, strict=True) if op
        },
        states=dict(state.split(":") for state in traits["rule_states"].split()),
        defaults={k: v for k, v in arguments.items() if k not in {*_COMMON, rate_port}},
        weight_decay=arguments["weight_decay"],
        sign=1 if "subtracts" in traits else -1,
        rate_port=rate_port,
        needs_float32_state="needs_float32_state" in traits,
    )
