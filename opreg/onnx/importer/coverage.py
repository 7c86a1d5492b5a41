"""The table of operators in the manual: `python -m opreg.onnx.importer.coverage docs/onnx.md`."""

import itertools
import sys
from collections import defaultdict
from pathlib import Path

import onnx
from onnx.defs import OpSchema

from opreg.onnx.importer.table import NEWEST_OPSET, entry_for

OLDEST_OPSET = 7
MARK = "<!-- `make generated` writes the rest of this page. -->\n"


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
    return "\n".join([f"Not supported: {', '.join(missing)}.", "", *lines, ""])


def with_current_table(page: str) -> str:
    return page.partition(MARK)[0] + MARK + "\n" + coverage_table()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text()))
