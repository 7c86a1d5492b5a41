"""Lookups in sharded tables, as a node of autograd. However many, they share their messages.

Each rank sends the owners its ids, gets back vectors, and pools them. The gradient of each vector
goes the same way as the ids, and is then that of an ordinary lookup in the owner's rows.
"""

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


def _words(count: int) -> Any:
    return torch.from_dlpack(_native.recycled_words(count))


class _Vectors:
    """The memory of the replies, or of their gradients: from the others, own, and for the others.

    What this rank asked for is then one piece, and so is what it serves, and its own is not copied.
    """

    def __init__(self, exchange: "_Exchange") -> None:
        asked, served, own = map(sum, exchange.floats), exchange.floats[1], exchange.ranks.rank
        middle, length = asked
        memory = _words(middle + length - served[own]).view(torch.float32)
        self.asked, self.for_others = memory[:middle], memory[middle:]
        pieces = memory[middle - served[own] :].split([r * w for r, w in exchange.shapes])
        matrices = [x.view(shape) for x, shape in zip(pieces, exchange.shapes, strict=True)]
        count = len(exchange.tables)
        self.served = [matrices[k::count] for k in range(count)]  # By lookup, then by source.


class _Exchange:
    """The lookups that all the ranks make at one time."""

    def __init__(self, gradients: Gradients, questions: Sequence[Question]) -> None:
        self.gradients, self.ranks = gradients, gradients.ranks
        self.tables = [question.table for question in questions]
        self._places = [(q.result, Request(None, column=q.request.column)) for q in questions]
        self._routes = _native.Routes(host, self.ranks.rank, self.ranks.size)
        for table, request, bags, _, feature in questions:
            given = [x.contiguous() if torch.is_tensor(x) else x for x in request]
            try:
                self._routes.add(tuple(given), bags, *table._routing())
            except IndexError as error:
                raise IndexError(f"feature '{feature}': " * bool(feature) + str(error)) from None
        self._send_ids(self.ranks)

    def _send_ids(self, ranks: Ranks) -> None:
        capsule, sent, asked = self._routes.write(torch.get_num_threads())
        names = ", ".join(table.weight._shard.name for table in self.tables)
        received = ranks.meet(f"a lookup in {names}", sent).tolist()
        self.number = self.gradients.lookups_made = self.gradients.lookups_made + 1
        sent_words, words = list(map(sum, sent)), list(map(sum, received))
        outgoing, incoming = torch.from_dlpack(capsule), _words(sum(words) - words[ranks.rank])
        started = ranks.exchange(outgoing, sent_words, incoming, words)

        arrays = outgoing[len(outgoing) - words[ranks.rank] :].split(sent[ranks.rank])
        arrays += incoming.split([size for rank in ranks.others for size in received[rank]])
        orders = list(map(Order, arrays[::3], arrays[1::3], arrays[2::3]))
        count, served = len(self.tables), [0] * ranks.size
        self.shapes: list[tuple[int, int]] = []  # Of the replies, by source and then by lookup.
        for rank in (ranks.rank, *ranks.others):
            for table, ids, bags in zip(
                self.tables, received[rank][::3], received[rank][1::3], strict=True
            ):
                self.shapes.append((bags or ids // table._id_words, table.embedding_dim))
                served[rank] += self.shapes[-1][0] * table.embedding_dim
        self.floats = asked, served
        ranks.wait(started)
        self._orders = [orders[k::count] for k in range(count)]

    def fetch(self, shapes: Sequence[Any]) -> list[Any]:
        vectors, threads = _Vectors(self), torch.get_num_threads()
        self._requests = [t._serve(x) for t, x in zip(self.tables, self._orders, strict=True)]
        lookups = [
            (weight, request, rows)
            for weight, requests, replies in zip(
                [table.weight for table in self.tables], self._requests, vectors.served, strict=True
            )
            for request, rows in zip(requests, replies, strict=True)
        ]
        host.look_up_each(lookups, threads)
        asked, served = self.floats
        started = self.ranks.exchange(vectors.for_others, served, vectors.asked, asked)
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

    def uses(self, k: int, vectors: _Vectors) -> list[Use]:
        requests = self.tables[k]._for_gradient(self._requests[k], self._orders[k])
        return list(zip(requests, vectors.served[k], strict=True))


def _with_whole_rows(grad: Any) -> Any:
    return grad if grad.ndim == 2 and grad.stride(1) == 1 else grad.contiguous()


class _Delivery:
    def __init__(self, exchange: _Exchange, grads: Sequence[Any], wanted: list[bool]) -> None:
        self.number, self._exchange, self._wanted = exchange.number, exchange, wanted
        self._vectors = exchange.spread(grads)

    def send(self) -> Any:
        (asked, served), vectors = self._exchange.floats, self._vectors
        return self._exchange.ranks.exchange(vectors.asked, asked, vectors.for_others, served)

    def accumulate(self) -> None:
        for k, table in enumerate(self._exchange.tables):
            if self._wanted[k]:
                _accumulate(table.weight, self._exchange.uses(k, self._vectors))


def _accumulate(weight: Any, uses: list[Use]) -> None:
    if weight.grad_dtype is not torch.float32 or not PendingGradient.add_to(weight, uses):
        grad = summed([(weight.shape, uses)])[0].to(weight.grad_dtype)
        weight.grad = grad if weight.grad is None else weight.grad + grad
    weight.grad.ranks = weight._shard.ranks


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
        return tuple(exchange.fetch(shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        exchange = ctx.exchange
        with exchange.ranks.sharing_errors():
            pairs = zip(exchange.tables, ctx.next_functions, strict=True)
            wanted = [_is_wanted(table.weight, node) for table, (node, _) in pairs]
            exchange.gradients.current_pass().append(_Delivery(exchange, grads, wanted))
        return (None,) * (2 + len(wanted))


def fetch(questions: Sequence[Question], shapes: Sequence[Any]) -> tuple[Any, ...]:
    """Return a float32 tensor of each shape. Every rank must ask of the same tables."""
    weights = [question.table.weight for question in questions]
    return _Fetch.apply(_Exchange(questions[0].table._sharding, questions), shapes, *weights)
