"""Deciding which tables are split, and giving every rank its first values."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed, nn

from opreg.errors import Error
from opreg.torch import _memory
from opreg.torch._collection import EmbeddingBagCollection
from opreg.torch._convert import convert
from opreg.torch._distributed.gradients import Gradients, hookable
from opreg.torch._distributed.modules import (
    OnRanks,
    ShardedCollection,
    ShardedFixedTable,
    ShardedGrowingTable,
    mixed,
)
from opreg.torch._distributed.placement import GROWING, Shard, regrouped
from opreg.torch._distributed.ranks import Ranks
from opreg.torch._growing import Growing, GrowingEmbedding, GrowingEmbeddingBag
from opreg.torch._host import on_huge_pages
from opreg.torch._slots import Slots
from opreg.torch._tables import STORED, Embedding, EmbeddingBag, Table
from opreg.train.distributed.tables import Table as Layout

_MESSAGE_BYTES = 1 << 25
_FORWARDS = {x.forward for x in (Embedding, EmbeddingBag, GrowingEmbedding, GrowingEmbeddingBag)}


def shard(
    model: Any, *, min_rows: int = 1000, replicate: Iterable[str] = (), group: Any = None
) -> Any:
    """Split the large tables of `model` by row over the ranks, in place, and return it.

    The model is converted first. Tables of fewer than `min_rows` rows, those within the modules
    that `replicate` names, and all other parameters stay whole, and `backward` averages their
    gradients. Values are rank 0's, and what it made on the meta device gets new ones. `group` is
    a process group with a backend for the CPU, such as gloo. Every rank in it must call this.
    """
    if not distributed.is_initialized():
        raise Error("call torch.distributed.init_process_group before shard")
    ranks = Ranks(group)
    with ranks.sharing_errors():
        split = _tables_to_split(model, min_rows, replicate, ranks.size)
        is_new = _agree(model, split, ranks)
    buffers = [(m, name) for m in model.modules() for name, _ in m.named_buffers(recurse=False)]
    whole = [param for param in model.parameters() if param not in split]
    seed = int(torch.randint(2**31, (), device="cpu"))
    # Ranks are often seeded alike, and their rows must differ.
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed + ranks.rank)
        _make_whole_ones(model, split)
        ranks.broadcast([*whole, *(getattr(*each) for each in buffers)])
        if ranks.size == 1:
            return model
        trainable = [param for param in whole if param.is_floating_point() or param.is_complex()]
        gradients = Gradients(ranks, trainable, buffers)
        for first, (weight, name) in enumerate(split.items()):
            if isinstance(table := model.get_submodule(name), Growing):
                shard = Shard(f"'{name}'", GROWING, ranks, table.max_rows)
                _keep_growing_share(table, shard)
            else:
                shard = Shard(f"'{name}'", Layout(len(weight), first), ranks)
                _keep_share(weight, shard, is_new[first])
            weight._shard = shard
            with hookable(weight):
                weight.register_hook(functools.partial(_refuse_other_uses, shard.name))
        _change_modules(model, split, gradients)
        for name in itertools.compress(split.values(), is_new):
            _reset(model, name)
    return model


def _tables_to_split(
    model: Any, min_rows: int, replicate: Iterable[str], ranks: int
) -> dict[Any, str]:
    """Convert the model, and return the weights to split, each with the name of a module of it."""
    if any(hasattr(module, "_sharding") for module in model.modules()):
        raise Error("the model is sharded already")
    if isinstance(replicate, str):
        raise TypeError("replicate must be a list of the names of modules")
    kept = {param for name in replicate for param in model.get_submodule(name).parameters()}
    dense = [table for table in model.modules() if isinstance(table, Table) and not table.sparse]
    convert(model)
    for table in dense:
        table.sparse = False
    split: dict[Any, str] = {}
    for name, module in model.named_modules():
        if not _can_split(module):
            kept.update(module.parameters(recurse=False))
        elif _needs_splitting(module, min_rows):
            split.setdefault(module.weight, name)
    for name, module in model.named_modules():
        if isinstance(module, Growing) and ranks > 1:
            if module.weight in kept:
                raise Error(f"'{name}' grows, so it must be split, and cannot be replicated")
            if (module.max_rows or ranks) < ranks:
                raise Error(f"'{name}' needs a max_rows of at least 1 for each of {ranks} ranks")
    return {weight: name for weight, name in split.items() if weight not in kept and ranks > 1}


def _needs_splitting(table: Any, min_rows: int) -> bool:
    # Replicas would each admit, count or limit the norms of their own rank's ids.
    sees_all_ids = isinstance(table, Growing) or table.scale_grad_by_freq or table.max_norm
    return bool(sees_all_ids) or len(table.weight) >= min_rows


def _can_split(module: Any) -> bool:
    return (
        type(module).forward in _FORWARDS
        and "weight" in module._parameters
        and "forward" not in vars(module)
        and module.sparse
        and module.weight.dtype in STORED
        and module.weight.device.type in ("cpu", "meta")
    )


def _agree(model: Any, split: dict[Any, str], ranks: Ranks) -> list[bool]:
    """Check that the ranks have one model. Returns which tables have no values on rank 0."""
    for name, module in model.named_modules():
        if any(x.is_meta for x in _own_tensors(module)) and not hasattr(module, "reset_parameters"):
            raise Error(f"'{name}' is on the meta device, and has no reset_parameters to fill it")
    growing = {x.weight: x for x in model.modules() if isinstance(x, Growing)}
    described = []
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        size = str(list(x.shape))
        if table := growing.get(x):
            size = f"[max_rows={table.max_rows}, {x.shape[1]}], admit_after={table.admit_after}"
        described.append(f"'{name}', {x.dtype}{size}" + ", to be split" * (x in split))
    ranks.meet("shard")
    (first, is_new), *others = ranks.gather((described, [weight.is_meta for weight in split]))
    for rank, (theirs, _) in enumerate(others, 1):
        for a, b in itertools.zip_longest(first, theirs, fillvalue="nothing more"):
            if a != b:
                raise Error(f"the models differ: rank 0 has {a}, where rank {rank} has {b}")
    return is_new


def _own_tensors(module: Any) -> list[Any]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _put(tensor: Any, values: Any) -> None:
    """Give a tensor other memory. It stays the same object, so ties and optimizers are kept."""
    tensor.grad = None
    if not tensor.is_meta:
        tensor.data = values
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, values)


def _make_whole_ones(model: Any, split: dict[Any, str]) -> None:
    """Fill what is on the meta device and is not to be split."""
    new = []
    for name, module in model.named_modules():
        for tensor in _own_tensors(module):
            if tensor.is_meta and tensor not in split:
                _put(tensor, on_huge_pages(torch.empty_like(tensor, device="cpu")))
                new.append(name)
    for name in dict.fromkeys(new):
        _reset(model, name)


def _reset(model: Any, name: str) -> None:
    module, grandparent = model.get_submodule(name), ".".join(name.split(".")[:-2])
    if isinstance(model.get_submodule(grandparent), EmbeddingBagCollection):
        bound = module.num_embeddings**-0.5
        module.weight.uniform_(-bound, bound)
    else:
        module.reset_parameters()


def _keep_share(weight: Any, shard: Shard, is_new: bool) -> None:
    shape = len(shard.ids), weight.shape[1]
    if folder := _memory.folder_of(weight):
        rows = _memory.zeros(shape, weight.dtype, folder)
    else:
        rows = on_huge_pages(torch.empty(shape, dtype=weight.dtype, device="cpu"))
    if not is_new:
        _scatter(weight, rows, shard)
    _put(weight, rows)


def _keep_growing_share(table: Any, shard: Shard) -> None:
    state, ranks = table.state_dict(), shard.ranks
    shapes = ranks.gather({key: x.shape for key, x in state.items()})[0]
    if ranks.rank > 0:
        state = {key: x.new_empty(shapes[key]) for key, x in state.items()}
    ranks.broadcast(list(state.values()))
    index, (slots,) = regrouped([state], shard)
    index["reused"] = torch.arange(1, len(slots), device="cpu")  # Any state is of the old slots.
    table.max_rows = shard.own_max_rows
    table._slots = Slots(table.admit_after, table.max_rows)
    table._take_state(state | index | {"weight": state["weight"][slots]})


def _scatter(whole: Any, rows: Any, shard: Shard) -> None:
    """Fill `rows` with this rank's share of rank 0's table."""
    ranks, row_bytes = shard.ranks, rows.shape[1] * rows.element_size()
    step = max(_MESSAGE_BYTES // max(row_bytes * ranks.size, 1), 1)
    shares = [shard.layout.share(rank, ranks.size) for rank in range(ranks.size)]
    nothing, none = torch.empty(0, dtype=torch.uint8, device="cpu"), [0] * ranks.size
    for start in range(0, max(map(len, shares)), step):
        own = rows[start : start + step]
        if ranks.rank == 0:
            ids = [share[start : start + step] for share in shares]
            first, *parts = (whole[each.start : each.stop : each.step] for each in ids)
            own.copy_(first)
            sent = torch.cat(parts).flatten().view(torch.uint8)
            ranks.wait(ranks.exchange(sent, [len(x) * row_bytes for x in ids], nothing, none))
        else:
            received = own.flatten().view(torch.uint8)
            ranks.wait(ranks.exchange(nothing, none, received, [len(received), *none[1:]]))


def _refuse_other_uses(name: str, grad: Any) -> None:
    if grad is not None:
        raise Error(
            f"the weight of {name} is used outside a lookup, but it has only this rank's rows: "
            f"pass replicate=[{name}] to shard"
        )


def _change_modules(model: Any, split: dict[Any, str], gradients: Gradients) -> None:
    collections = [m for m in model.modules() if isinstance(m, EmbeddingBagCollection)]
    collected = {table for each in collections for table in each.embedding_bags.values()}
    has_unheard_errors = False
    for module in model.modules():
        module._sharding = gradients
        is_table, is_split = isinstance(module, Table), any(x in split for x in module.parameters())
        if is_split and is_table:
            mixin: type = ShardedGrowingTable if isinstance(module, Growing) else ShardedFixedTable
        elif is_split and module in collections:
            mixin = ShardedCollection
        elif module in collections or (is_table and module not in collected):
            mixin, has_unheard_errors = OnRanks, True
        else:
            continue
        module.__class__ = mixed(mixin, module.__class__)
    # A lookup in a whole table needs no other rank, so they hear of its error only if they meet.
    if has_unheard_errors:
        model.register_forward_hook(functools.partial(_end_forward, gradients.ranks))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end_forward(ranks: Ranks, *_: Any) -> None:
    ranks.meet("the end of a forward pass")
