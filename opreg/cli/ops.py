"""List the operators, or describe some."""

import argparse

from opreg.graph import catalogue
from opreg.graph.schema import operator_names, schema_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="operators to describe")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print the catalogue as Markdown")
    form.add_argument("--stubs", action="store_true", help="print type stubs for opreg.ops")


def run(args: argparse.Namespace) -> None:
    schemas = [schema_of(name) for name in args.names or operator_names()]
    if args.markdown or args.stubs:
        print((catalogue.markdown if args.markdown else catalogue.type_stubs)(schemas), end="")
    elif args.names:
        print("\n\n\n".join(map(catalogue.help_text, schemas)))
    else:
        for schema in sorted(schemas, key=lambda each: each.family):
            print(f"{schema.family:<14}{schema.name:<32} {catalogue.summary(schema)}")
