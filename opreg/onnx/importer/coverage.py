"""The manual's page of ONNX operators, which running this module prints."""

import itertools
from collections import defaultdict

import onnx
from onnx.defs import OpSchema

from opreg.onnx.importer.table import NEWEST_OPSET, entry_for

OLDEST_OPSET = 7
_HEAD = """# ONNX operators

This page is generated. An operator runs as one of opreg's, as a short lowering onto several, or as
the function body that ONNX defines for it.
"""


def _how(schema: OpSchema) -> str:
    if entry := entry_for(schema):
        return f"`{entry.renamed_to}`" if entry.renamed_to else "lowering"
    return "function body" if schema.has_function or schema.has_context_dependent_function else ""


def coverage_table() -> str:
    """Return Markdown that says how each operator of the default domain is imported."""
    versions: dict[str, list[OpSchema]] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version <= NEWEST_OPSET:
            versions[schema.name].append(schema)
    lines, missing = ["| Operator | From opset | Runs as |", "|---|---|---|"], []
    for name, schemas in sorted(versions.items()):
        schemas.sort(key=lambda schema: schema.since_version)
        ways = {max(schema.since_version, OLDEST_OPSET): _how(schema) for schema in schemas}
        if not any(ways.values()):
            missing.append(name)
            continue
        for how, opsets in itertools.groupby(ways, ways.get):
            lines.append(f"| {name} | {next(opsets)} | {how or 'not supported'} |")
    return "\n".join([_HEAD, f"Not supported: {', '.join(missing)}.", "", *lines, ""])


if __name__ == "__main__":
    print(coverage_table(), end="")
