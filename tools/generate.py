"""Writes the files that follow from the declarations. With --check, it names the stale ones."""

import sys
from pathlib import Path

from opreg.graph import catalogue
from opreg.graph.schema import operator_names, schema_of

ROOT = Path(__file__).resolve().parent.parent
OPERATORS = ROOT / "docs/reference/operators"


def main() -> None:
    schemas = [schema_of(name) for name in operator_names()]
    texts = {OPERATORS / name: text for name, text in catalogue.pages(schemas).items()}
    texts[ROOT / "opreg/ops.pyi"] = catalogue.type_stubs(schemas)
    paths = sorted({*texts, *OPERATORS.glob("*.md")})
    stale = [x for x in paths if not x.exists() or x.read_text("utf-8") != texts.get(x)]
    if "--check" in sys.argv:
        sys.exit(f"run `make generated` for {', '.join(x.name for x in stale)}" if stale else 0)
    OPERATORS.mkdir(parents=True, exist_ok=True)
    for path in stale:
        path.write_text(texts[path], "utf-8") if path in texts else path.unlink()


if __name__ == "__main__":
    main()
