"""Lookups in sharded tables, as a node of autograd. However many, they share their messages.

Each rank sends the owners its ids, gets back vectors, and pools them. The gradient of each vector
goes the same way as the ids, and is then that of an ordinary lookup in the owner's rows.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opreg import _native
from opreg.errors import Error
from opreg.torch._distributed.gradients import Gradients
from opreg.torch._distributed.ranks import Ranks
from opreg.torch._gradients import PendingGradient, Request, Use, summed
from opreg.torch._host import host


class Question(NamedTuple):
    """A lookup that this rank makes."""

    table: Any
    request: Request
    bags: int
    result: int = 0  # The tensor whose columns it fills.
    feature: str = ""


class Order(NamedTuple):
    """One rank's part of a lookup, as it reaches the owner. routes.h describes the arrays."""

    ids: Any
    starts: Any
    extras: Any


class Service(NamedTuple):
    """Every rank's order for one lookup, as lookups in the owner's rows."""

    requests: list[Request]
    for_gradient: list[Request]
    lease: Any = None  # On the rows of a growing table.


def _words(count: int) -> Any:
    return torch.from_dlpack(_native.recycled_words(count))


class _Vectors:
    """The memory of the replies, or of their gradients: from the others, own, and for the others.

    What this rank asked for is then one piece, and so is what it serves, and its own is not copied.
    """

    def __init__(self, exchange: _Exchange) -> None:
        end, own = sum(exchange.asked), exchange.asked[exchange.ranks.rank]
        memory = _words(end - own + sum(exchange.served)).view(torch.float32)
        self.asked, self.for_others = memory[:end], memory[end:]
        pieces = memory[end - own :].split([rows * width for rows, width in exchange.shapes])
        matrices = [x.view(shape) for x, shape in zip(pieces, exchange.shapes, strict=True)]
        self.served = exchange.by_lookup(matrices)


class _Exchange:
    """The lookups that all the ranks make at one time."""

    def __init__(self, gradients: Gradients, questions: Sequence[Question]) -> None:
        self.gradients, self.ranks = gradients, gradients.ranks
        self.tables = [question.table for question in questions]
        self._places = [(q.result, Request(None, column=q.request.column)) for q in questions]
        self._routes = _native.Routes(host, self.ranks.rank, self.ranks.size)
        for table, request, bags, _, feature in questions:
            given = [x.contiguous() if hasattr(x, "contiguous") else x for x in request]
            try:
                self._routes.add(tuple(given), bags, *table._routing())
            except IndexError as error:
                raise IndexError(f"feature '{feature}': " * bool(feature) + str(error)) from None
        self._ask(self.ranks)

    def _ask(self, ranks: Ranks) -> None:
        capsule, sent, self.asked = self._routes.write(torch.get_num_threads())
        names = ", ".join(table.weight._shard.name for table in self.tables)
        received = ranks.meet(f"a lookup in {names}", sent).tolist()
        self.number = self.gradients.lookups_made = self.gradients.lookups_made + 1
        with ranks.exchanging():
            orders = self.by_lookup(self._swap_ids(torch.from_dlpack(capsule), sent, received))
        # A table that grows may have no room, and the others then hear of that.
        grows = any(table._blank_row for table in self.tables)
        with contextlib.nullcontext() if grows else ranks.exchanging():
            self.services = [t._serve(x) for t, x in zip(self.tables, orders, strict=True)]
        if grows:
            ranks.meet("the admission of new ids")

    def by_lookup(self, pieces: list[Any]) -> list[list[Any]]:
        """Regroup what is in the order of its sources, this rank first, and then of the lookups."""
        return [pieces[k :: len(self.tables)] for k in range(len(self.tables))]

    def _swap_ids(self, outgoing: Any, sent: Any, received: Any) -> list[Order]:
        """`sent` and `received` have, for each rank, the lengths of the arrays in its message."""
        ranks, words = self.ranks, list(map(sum, received))
        incoming = _words(sum(words) - words[ranks.rank])
        started = ranks.exchange(outgoing, list(map(sum, sent)), incoming, words)

        self.shapes: list[tuple[int, int]] = []  # Of the replies.
        self.served = [0] * ranks.size  # Floats, as `asked` is.
        for rank in (ranks.rank, *ranks.others):
            sizes = received[rank]
            for table, ids, bags in zip(self.tables, sizes[::3], sizes[1::3], strict=True):
                self.shapes.append((bags or ids // table._id_words, table.embedding_dim))
                self.served[rank] += self.shapes[-1][0] * table.embedding_dim
        arrays = outgoing[len(outgoing) - words[ranks.rank] :].split(sent[ranks.rank])
        arrays += incoming.split([size for rank in ranks.others for size in received[rank]])
        ranks.wait(started)
        return list(map(Order, arrays[::3], arrays[1::3], arrays[2::3]))

    def fetch(self, shapes: Sequence[Any]) -> list[Any]:
        vectors, threads = _Vectors(self), torch.get_num_threads()
        own, others = list[Any](), list[Any]()
        for table, service, replies in zip(self.tables, self.services, vectors.served, strict=True):
            first, *rest = zip(itertools.repeat(table.weight), service.requests, replies)
            own.append(first)
            others += rest
        host.look_up_each(others, threads)
        started = self.ranks.exchange(vectors.for_others, self.served, vectors.asked, self.asked)
        host.look_up_each(own, threads)
        results = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
        self.ranks.wait(started)
        self._routes.pool(vectors.asked, self._columns(results), threads)
        return results

    def _columns(self, results: Sequence[Any]) -> list[tuple[Any, Request]]:
        return [(results[k], request) for k, request in self._places]

    def spread(self, grads: Sequence[Any]) -> _Vectors:
        vectors, columns = _Vectors(self), self._columns(list(map(_with_whole_rows, grads)))
        self._routes.spread(vectors.asked, columns, 1 / self.ranks.size, torch.get_num_threads())
        return vectors


def _with_whole_rows(grad: Any) -> Any:
    return grad if grad.ndim == 2 and grad.stride(1) == 1 else grad.contiguous()


class _Delivery:
    def __init__(self, exchange: _Exchange, grads: Sequence[Any], wanted: list[bool]) -> None:
        self.number, self._exchange, self._wanted = exchange.number, exchange, wanted
        self._vectors = exchange.spread(grads)

    def send(self) -> Any:
        exchange, vectors = self._exchange, self._vectors
        sent, received = (vectors.asked, exchange.asked), (vectors.for_others, exchange.served)
        return exchange.ranks.exchange(*sent, *received)

    def accumulate(self) -> None:
        exchange = self._exchange
        for k in itertools.compress(itertools.count(), self._wanted):
            uses = zip(exchange.services[k].for_gradient, self._vectors.served[k], strict=True)
            _accumulate(exchange.tables[k].weight, list(uses))


def _accumulate(weight: Any, uses: list[Use]) -> None:
    if weight.grad_dtype is not torch.float32 or not PendingGradient.add_to(weight, uses):
        grad = summed([(weight.shape, uses)])[0].to(weight.grad_dtype)
        weight.grad = grad if weight.grad is None else weight.grad + grad


def _is_wanted(weight: Any, node: Any) -> bool:
    if node is None or not weight.requires_grad:
        return False
    # The first hook is the one that refuses other uses of the weight.
    if len(weight._backward_hooks) > 1 or weight._post_accumulate_grad_hooks:
        raise Error(f"{weight._shard.name} is sharded, so its gradient cannot have a hook")
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        raise Error(
            f"{weight._shard.name} is sharded, so it needs backward(), not grad()"
        ) from None


class _Fetch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, shapes: Any, *weights: Any) -> tuple[Any, ...]:
        ctx.exchange = exchange
        with exchange.ranks.exchanging():
            return tuple(exchange.fetch(shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        exchange = ctx.exchange
        with exchange.ranks.sharing_errors():
            pairs = zip(exchange.tables, ctx.next_functions, strict=True)
            wanted = [_is_wanted(table.weight, node) for table, (node, _) in pairs]
            for service in reversed(exchange.services):
                if service.lease:
                    service.lease(None)
            exchange.gradients.current_pass().append(_Delivery(exchange, grads, wanted))
        return (None,) * (2 + len(wanted))


def fetch(questions: Sequence[Question], shapes: Sequence[Any]) -> tuple[Any, ...]:
    """Return a float32 tensor of each shape. Every rank must ask of the same tables."""
    weights = [question.table.weight for question in questions]
    return _Fetch.apply(_Exchange(questions[0].table._sharding, questions), shapes, *weights)
