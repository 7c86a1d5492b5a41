"""Optimizing a net against the weights in a workspace."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from opreg.errors import Error
from opreg.graph.blobs import Blobs, blob_names
from opreg.graph.dataflow import net_inputs, net_outputs, written_blobs
from opreg.graph.net import Net
from opreg.graph.recurrence.lowering import inlined_net
from opreg.graph.tensors import DTYPE_NAMES
from opreg.inference.labels import Label
from opreg.inference.passes import PASSES, Pass
from opreg.inference.passes.graph import Graph, is_transparent
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.current import current_workspace
from opreg.runtime.workspace import Workspace


def check_net(net: NetDef, keep: Collection[str], warned_of_fallback: bool = False) -> None:
    """Fail as creating the net would, so that errors are about the net as it was written."""
    scratch = Workspace()
    scratch.warned_of_fallback = warned_of_fallback
    for name in net_inputs(net):
        scratch.declare(name)
    scratch.create_net(net)
    for name in keep:
        if not scratch.is_declared(name):
            raise Error(f"the net neither reads nor writes '{name}', so it cannot be an output")


class Rewritten(NamedTuple):
    net: NetDef
    baked: set[str]  # The weights that were built into it.
    derived: set[str]  # The blobs that were made from those.
    labels: list[Label]


def rewrite(
    net: NetDef,
    workspace: Workspace,
    fed: Collection[str],
    keep: Collection[str],
    *,
    winograd: bool = True,
    consume: bool = False,
    passes: Sequence[Pass] = PASSES,
) -> Rewritten:
    """Run the passes on a net that has been checked, and is transparent.

    With `consume`, each weight leaves the workspace once it is no longer needed, so that no two
    copies of the model exist at once.
    """
    weights = {}
    for name in net_inputs(net):
        # What can be changed from outside would go on changing, unseen by anything made from it.
        is_fixed = name in workspace and (consume or not workspace.is_exposed(name))
        if is_fixed and DTYPE_NAMES.get(workspace.tensor(name).data_type, "object") != "object":
            weights[name] = workspace.view(name)
    graph = Graph(inlined_net(net), weights, fed, keep, winograd)
    for name in graph.weights if consume else ():
        del workspace[name]
    for run_pass in passes:
        run_pass(graph)
    derived = {constant.name for constant in graph.constants} - graph.weights
    for constant in graph.constants:
        if consume or constant.name in derived:
            workspace.share(constant.name, constant.array)
    result = graph.to_proto()
    read = dict.fromkeys(net_inputs(result))
    result.external_input.extend({name: None for name in fed if name in read} | read)
    result.external_output.extend(keep)
    return Rewritten(result, graph.baked, derived, graph.labels())


def optimize(
    net: Net | NetDef,
    workspace: Workspace | None = None,
    *,
    inputs: Blobs = None,
    keep: Blobs = None,
    winograd: bool = True,
) -> NetDef:
    """Return a faster net for inference, to be run in `workspace`, by default the current one.

    `inputs` are the blobs that you will feed: by default those that the workspace lacks, or else
    the net's first. `keep` are those that you will fetch: by default the net's outputs. Any other
    blob that the net would have written is removed from the workspace.

    Packed weights are added to the workspace, and those that they were made from are frozen.
    Deleting a frozen weight thaws it, and stops the optimized net from running. Nothing is made
    from a blob that a shared array or a view can change, so such a change takes effect.
    """
    net = net.Proto() if isinstance(net, Net) else net
    workspace = current_workspace() if workspace is None else workspace
    read = net_inputs(net)
    fed = [name for name in read if name not in workspace] or read[:1]
    fed = fed if inputs is None else blob_names(inputs)
    kept = net_outputs(net) if keep is None else blob_names(keep)
    if unknown := set(fed).difference(read):
        raise Error(f"the net has no input '{min(unknown)}'")
    if not is_transparent(net):
        return NetDef.FromString(net.SerializeToString())
    check_net(net, kept)
    result, baked, derived, _ = rewrite(net, workspace, fed, kept, winograd=winograd)
    for name in written_blobs(net) - written_blobs(result) - set(read):
        workspace.discard(name)
    for name in baked:
        workspace.freeze(name, derived)
    return result
