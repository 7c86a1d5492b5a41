"""Caffe2's view of a net as versions of blobs, which scripts use to prune and to convert nets."""

from collections.abc import Iterable

from opreg.graph.blobs import Blob, blob_name
from opreg.graph.net import Net
from opreg.proto.caffe2_pb2 import NetDef

Versioned = tuple[str, int]  # A blob, and how often it has been written.
Ssa = list[tuple[list[Versioned], list[Versioned]]]  # Each operator's inputs and outputs.


def get_ssa(
    net: Net | NetDef | list[Net | NetDef], blob_versions: dict[str, int] | None = None
) -> tuple[Ssa, dict[str, int]]:
    """Return each operator's blobs with their versions, and the last version of each blob.

    `blob_versions` has those from before the net, and is updated.
    """
    versions = {} if blob_versions is None else blob_versions
    if isinstance(net, list):
        return [step for each in net for step in get_ssa(each, versions)[0]], versions
    proto, ssa = net.Proto() if isinstance(net, Net) else net, Ssa()
    for name in proto.external_input:
        versions.setdefault(name, 0)
    for op in proto.op:
        inputs = [(x, versions.setdefault(x, 0)) for x in op.input]
        for name in op.output:
            versions[name] = versions.get(name, 0) + 1
        ssa.append((inputs, [(y, versions[y]) for y in op.output]))
    return ssa, versions


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    """Return the blobs that are read before any operator writes them."""
    return {name for inputs, _ in ssa for name, version in inputs if version == 0}


def get_output_producers(ssa: Ssa) -> dict[Versioned, int]:
    """Return the position of the operator that writes each version."""
    return {y: position for position, (_, outputs) in enumerate(ssa) for y in outputs}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: dict[str, int], inputs: Iterable[Blob], outputs: Iterable[Blob]
) -> list[int]:
    """Return the positions of the operators that compute `outputs` from `inputs`."""
    given, wanted = (
        {(name, blob_versions[name]) for name in map(blob_name, blobs)}
        for blobs in (inputs, outputs)
    )
    wanted, found = wanted - given, []
    for position, (reads, writes) in reversed(list(enumerate(ssa))):
        if not wanted.isdisjoint(writes):
            wanted.update(x for x in reads if x not in given)
            found.append(position)
    return found[::-1]
