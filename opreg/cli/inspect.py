"""Describe a model, a checkpoint, a weight file or a data set.

Nothing is run, so any file may be inspected, even one with operators that opreg lacks.
FLOPs are those of matrix products and convolutions, at two for each multiply-add.
"""

import argparse
import json
from collections import Counter
from typing import Any

import numpy as np

from opreg.cli import _models
from opreg.cli._tables import print_table
from opreg.errors import Error
from opreg.graph.tensors import proto_to_array
from opreg.io.db.records import read_records
from opreg.io.exported import Keys
from opreg.io.files import printable
from opreg.io.formats import DATABASES, identify_file
from opreg.io.models import holds_weights
from opreg.io.summary import BlobSummary
from opreg.io.weights import load_blobs
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_model(parser)
    _models.add_inputs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def run(args: argparse.Namespace) -> None:
    path, only_arrays = args.files[0], list(map(holds_weights, args.files)) == [True]
    if only_arrays and (example := _first_example(path)):
        report, show = _data_set_report(path, example), _print_data_set
    elif only_arrays and Keys.META_NET_DEF not in (blobs := load_blobs(path).blobs):
        report, show = _blobs_report(blobs), _print_blobs
    else:
        report, show = _model_report(args), _print_model
    if show is not _print_model and (args.input or args.shape or args.output):
        raise Error(f"--input, --shape and --output are for a model, and {path!r} holds no net")
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


def _type_text(entry: Report) -> str:
    return (entry["dtype"] or "?") + ("" if entry["shape"] is None else str(list(entry["shape"])))


def _first_example(path: str) -> list[TensorProto]:
    """Return the tensors of a data set's first record, or none if it is another kind of file."""
    if identify_file(path) not in DATABASES:
        return []
    _, value = next(read_records(path), (b"", b""))
    is_only_tensors = all(field.number == 1 for field in wire.fields(value))
    example = wire.decode(TensorProtos, value) if is_only_tensors else None
    return list(example.protos) if example else []


def _data_set_report(path: str, example: list[TensorProto]) -> Report:
    tensors = [
        BlobSummary.of(str(i), proto_to_array(proto))._asdict() for i, proto in enumerate(example)
    ]
    return {"records": sum(1 for _ in read_records(path)), "tensors": tensors}


def _print_data_set(report: Report) -> None:
    print_table(["Tensor", "Type"], [(t["name"], _type_text(t)) for t in report["tensors"]])
    print(f"\nThat is the first of {report['records']:,} records")


def _blobs_report(blobs: dict[str, Any]) -> Report:
    entries, elements = [], 0
    for name, value in blobs.items():
        if isinstance(value, np.ndarray):
            size = sum(map(len, value.flat)) if value.dtype == object else value.nbytes
            entries.append(BlobSummary.of(name, value)._asdict() | {"bytes": size})
            elements += value.size
        else:
            entries.append({"name": name, "dtype": value.type_name, "shape": None, "bytes": 0})
    return {"blobs": entries, "parameters": elements, "bytes": sum(e["bytes"] for e in entries)}


def _print_blobs(report: Report) -> None:
    rows = [(each["name"], _type_text(each), each["bytes"] or "") for each in report["blobs"]]
    print_table(["Blob", "Type", ">Bytes"], rows)
    print(f"\n{len(rows):,} blobs, {report['parameters']:,} elements, {report['bytes']:,} bytes")


def _model_report(args: argparse.Namespace) -> Report:
    model = _models.open_model(args)
    summary = _models.open_summary(model, args)
    operators = [
        {
            "type": each.op.type,
            "inputs": list(map(BlobSummary._asdict, each.inputs)),
            "outputs": list(map(BlobSummary._asdict, each.outputs)),
            "parameters": each.parameters,
            "flops": each.flops,
        }
        for each in summary.operators
    ]
    return {
        "name": model.predict_net.name,
        "inputs": list(map(BlobSummary._asdict, summary.inputs)),
        "outputs": list(map(BlobSummary._asdict, summary.outputs)),
        "weights": list(map(BlobSummary._asdict, summary.weights)),
        "operators": operators,
        "operator_counts": dict(Counter(each["type"] for each in operators).most_common()),
        "parameters": summary.parameters,
        "flops": summary.flops,
        "missing_operators": model.missing_operators(),
        "external_operators": model.external_operators(),
    }


def _print_model(report: Report) -> None:
    for heading in "Input", "Output":
        entries = report[f"{heading.lower()}s"]
        print_table([heading, "Type"], [(each["name"], _type_text(each)) for each in entries])
        print()
    rows = [
        (
            position,
            each["type"],
            _first_of([blob["name"] for blob in each["outputs"]]),
            "".join(map(_type_text, each["outputs"][:1])),
            each["parameters"] or "",
            "?" if each["flops"] is None else each["flops"] or "",
        )
        for position, each in enumerate(report["operators"])
    ]
    print_table([">#", "Operator", "Writes", "Type", ">Parameters", ">FLOPs"], rows)
    counts = ", ".join(f"{count} {name}" for name, count in report["operator_counts"].items())
    flops = report["flops"]
    totals = {
        "Operators": f"{len(rows):,} ({counts})",
        "Parameters": f"{report['parameters']:,}",
        "FLOPs": "unknown; --shape gives the shape of an input" if flops is None else f"{flops:,}",
        "Not in opreg": ", ".join(report["missing_operators"]),
        "Need --allow-external": ", ".join(report["external_operators"]),
    }
    print("", *(f"{key}: {printable(text)}" for key, text in totals.items() if text), sep="\n")


def _first_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
