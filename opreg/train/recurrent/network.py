"""Adding a RecurrentNetwork to a net."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, blob_name, scoped_names
from opreg.graph.dataflow import net_inputs
from opreg.graph.net import Net


def recurrent_net(
    net: Net,
    cell_net: Net,
    inputs: Sequence[tuple[Blob, Blob]],
    initial_cell_inputs: Sequence[tuple[Blob, Blob]],
    links: Mapping[Any, Blob],
    timestep: Blob | None = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Iterable[Blob] | None = None,
    forward_only: bool = False,
) -> tuple[BlobReference, ...]:
    """Run `cell_net` at each step of a sequence. Return each state's `_all` and `_last` blobs.

    `inputs` holds one pair: the cell's blob for a step, and the sequence, [steps, batch, ...].
    `initial_cell_inputs` pairs the cell's blob for each state with the state's first value, and
    `links` maps that blob to the one that the cell writes the next value to. `timestep` is the
    cell's blob for the step's number.

    Any result may have a gradient, so the last three arguments change nothing.
    """
    if len(inputs) != 1:
        raise Error(f"a recurrent net takes one sequence, got {len(inputs)}")
    ((step, sequence),) = inputs
    befores = [blob_name(before) for before, _ in initial_cell_inputs]
    after_of = {blob_name(before): blob_name(after) for before, after in links.items()}
    if unlinked := set(befores).difference(after_of):
        raise Error(f"`links` does not say which blob is the next value of '{min(unlinked)}'")
    afters = [after_of[before] for before in befores]
    prefix = net.NextName("recurrent") if scope is None else scope
    states = [f"{prefix}/{before}_states" for before in befores]
    number = blob_name(timestep or "timestep")

    own = {blob_name(step), number, *befores}
    given = scoped_names([sequence, *(first for _, first in initial_cell_inputs)])
    shared = [name for name in net_inputs(cell_net.Proto()) if name not in {*own, *given}]
    outputs = [BlobReference(after + part) for after in afters for part in ("_all", "_last")]
    twice = [state for state in states for _ in range(2)]
    results: tuple[BlobReference, ...] = net.RecurrentNetwork(
        list(map(BlobReference, [*given, *shared])),
        [*outputs, f"{prefix}/step_workspaces"],
        step_net=cell_net,
        timestep=number,
        recurrent_states=states,
        initial_recurrent_state_ids=range(1, 1 + len(states)),
        link_internal=[*befores, *afters, blob_name(step)],
        link_external=[*states, *states, given[0]],
        link_offset=[0] * len(states) + [1] * len(states) + [0],
        alias_src=twice,
        alias_dst=list(map(str, outputs)),
        alias_offset=[1, -1] * len(states),
    )
    return results[:-1]
