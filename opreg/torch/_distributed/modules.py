"""What `shard` mixes into the classes of tables and collections."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from opreg.errors import Error, warn
from opreg.torch._distributed.gradients import Gradients
from opreg.torch._distributed.lookups import Order, Question, Service, fetch
from opreg.torch._distributed.placement import INDEX, regrouped
from opreg.torch._gradients import Request
from opreg.torch._growing import Growing
from opreg.torch._tables import Table

_is_local = contextvars.ContextVar("is_local", default=False)


@contextlib.contextmanager
def own_rows() -> Iterator[None]:
    """Within this, a shard saves and loads its state as if it were a whole table."""
    token = _is_local.set(True)
    try:
        yield
    finally:
        _is_local.reset(token)


@functools.cache
def mixed(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {})


class OnRanks(nn.Module):  # type: ignore[misc]
    """A module whose errors, such as a bad id, are raised on every rank."""

    _sharding: Gradients

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._sharding.ranks.sharing_errors():
            return super().forward(*args, **kwargs)


class ShardedTable(OnRanks):
    """A table whose `weight` has this rank's rows. It asks their owners, and serves the others."""

    _id_words = 2

    def _is_plain(self, ids: Any) -> bool:
        if Table._is_plain(self, ids) or not (ids.is_nested or self._has_kernels(ids)):
            raise Error(
                f"{self.weight._shard.name} is sharded, so it stays on the CPU, takes a tensor of "
                "ids there, and cannot be traced or transformed"
            )
        return False

    def _translate(self, ids: Any) -> tuple[Any, Any]:
        self._is_plain(ids)
        return ids, None  # The owners find the rows,

    def _prepare(self, ids: Any) -> Any:
        return self.weight  # and prepare them.

    def _padding(self) -> int:
        return -1 if self.padding_idx is None else self.padding_idx % self.num_embeddings

    def _pooled(self, weight: Any, request: Request, bags: int) -> Any:
        return fetch([Question(self, request, bags)], [(bags, self.embedding_dim)])[0]

    def _rows(self, weight: Any, ids: Any) -> Any:
        shape = *ids.shape, self.embedding_dim
        return fetch([Question(self, Request(ids), ids.numel())], [shape])[0]

    def _joined_ids(self, orders: Sequence[Order]) -> tuple[Any, list[int]]:
        """Return the ids of all the orders, and how many each has."""
        ids = torch.cat([order.ids for order in orders])
        counts = [len(order.ids) // self._id_words for order in orders]
        return ids if self._id_words == 1 else ids.view(torch.int64), counts

    # State

    def _share_of(self, whole: dict[str, Any]) -> dict[str, Any]:
        """Return this rank's part of a whole table's state."""
        raise NotImplementedError

    def _mark(self) -> Any:
        _, layout, ranks, _ = self.weight._shard
        return torch.tensor([ranks.rank, ranks.size, layout.first], device="cpu")

    def _save_to_state_dict(self, saved: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(saved, prefix, keep_vars)
        if not _is_local.get():
            warn("a sharded model's state_dict has only this rank's rows: save it with Checkpoints")
            saved[prefix + "shard"] = self._mark()

    def _load_from_state_dict(self, saved: Any, prefix: str, metadata: Any, *args: Any) -> None:
        name, mark = self.weight._shard.name, saved.pop(prefix + "shard", None)
        if metadata.get("assign_to_params_buffers"):
            raise Error(f"{name} is sharded, so it cannot be loaded with assign=True")
        if mark is not None and not torch.equal(mark, self._mark()):
            raise Error(f"the rows of {name} were saved by another rank, or another number of them")
        if mark is None and not _is_local.get() and prefix + "weight" in saved:
            whole = {key.removeprefix(prefix): x for key, x in saved.items()}
            saved = saved | {prefix + key: x for key, x in self._share_of(whole).items()}
        super()._load_from_state_dict(saved, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sharded over {self._sharding.ranks.size} ranks"


def _requests(rows: Sequence[Any], orders: Sequence[Order], **padding: Any) -> list[Request]:
    requests = []
    for ids, (_, starts, extras) in zip(rows, orders, strict=True):
        weights = extras.view(torch.float32) if starts.numel() and extras.numel() else None
        requests.append(Request(ids, starts if starts.numel() else None, weights, **padding))
    return requests


class ShardedFixedTable(ShardedTable):
    """Its `num_embeddings` is still the whole table's."""

    @property
    def _id_words(self) -> int:  # type: ignore[override]
        return 1 if self.num_embeddings < 2**31 else 2

    def _routing(self) -> tuple[int, int, int, bool]:
        return *self.weight._shard.layout, self.embedding_dim, self.scale_grad_by_freq

    def _own_padding(self) -> int:
        ids, padding = self.weight._shard.ids, self._padding()
        return ids.index(padding) if padding in ids else -1

    def _serve(self, orders: Sequence[Order]) -> Service:
        joined, rows = None, [order.ids for order in orders]
        if self._id_words == 2 or self.max_norm is not None or self.scale_grad_by_freq:
            joined, counts = self._joined_ids(orders)
            rows = joined.split(counts)
        Table._prepare(self, joined)
        requests = _requests(rows, orders, padding=self._own_padding())
        if not self.scale_grad_by_freq:
            return Service(requests, requests)
        which = torch.unique(joined, return_inverse=True)[1]
        totals = which.bincount(torch.cat([order.extras for order in orders]).double())
        shares = zip(requests, totals[which].reciprocal().float().split(counts), strict=True)
        return Service(requests, [request._replace(weights=share) for request, share in shares])

    def _fill_padding_idx_with_zero(self) -> None:
        if (row := self._own_padding()) >= 0:
            self.weight.data[row] = 0

    def _share_of(self, whole: dict[str, Any]) -> dict[str, Any]:
        rows, shard = whole["weight"], self.weight._shard
        if len(rows) != self.num_embeddings:
            raise Error(f"{shard.name} has {self.num_embeddings} rows, but {len(rows)} were saved")
        return {"weight": rows[shard.ids.start :: shard.ids.step]}


class ShardedGrowingTable(ShardedTable):
    """Its `len`, `ids`, `evict` and `max_rows` are those of this rank's rows."""

    def _routing(self) -> tuple[int, int, int, bool]:
        return *self.weight._shard.layout, self.embedding_dim, self.admit_after > 1

    def _serve(self, orders: Sequence[Order]) -> Service:
        ids, counts = self._joined_ids(orders)
        if self.admit_after > 1 and self.training:
            # An id that was sent once still counts for each time that it came.
            again = [
                some.repeat_interleave(order.extras.clamp(max=self.admit_after) - 1)
                for some, order in zip(ids.split(counts), orders, strict=True)
                if not order.starts.numel()
            ]
            ids = torch.cat([ids, *again])
        slots, lease = Growing._translate(self, ids)
        Table._prepare(self, slots)
        requests = _requests(slots[: sum(counts)].split(counts), orders, padding=0, blank=True)
        return Service(requests, requests, lease)

    def _share_of(self, whole: dict[str, Any]) -> dict[str, Any]:
        if not whole.keys() >= {*INDEX}:
            return {}  # Loading then names what is missing.
        index, (slots,) = regrouped([whole], self.weight._shard)
        return index | {"weight": whole["weight"][slots]}


class ShardedCollection(OnRanks):
    """A collection with a sharded table. All of those share one exchange."""

    def _in_one_call(self, calls: list[tuple[Any, ...]]) -> Any:
        bags, pooled = self._questions(calls)
        if len(pooled) == len(calls):
            columns = itertools.accumulate(self._widths, initial=0)
            questions = [
                each._replace(request=each.request._replace(column=column))
                for each, column in zip(pooled.values(), columns, strict=False)
            ]
            return fetch(questions, [(bags, sum(self._widths))])[0]

        # Whatever may raise comes before the exchange, at which the other ranks hear of it.
        parts, asked, shapes = {}, dict[int, Question](), list[tuple[int, int]]()
        for k, (table, ids, *arguments) in enumerate(calls):
            if isinstance(table, ShardedTable):
                question = pooled.get(k) or Question(table, Request(ids), ids.numel())
                asked[k] = question._replace(result=len(shapes), feature=self._keys[k])
                shapes.append((question.bags, table.embedding_dim))
                continue
            try:
                parts[k] = table(ids, *arguments)
            except IndexError as error:
                raise IndexError(f"feature '{self._keys[k]}': {error}") from None
        for k, rows in zip(asked, fetch(list(asked.values()), shapes), strict=True):
            table, *arguments = calls[k]
            parts[k] = table._result(rows if k in pooled else table._pool(rows, *arguments))
        return torch.cat([parts[k] for k in range(len(calls))], 1)

    def _questions(self, calls: list[tuple[Any, ...]]) -> tuple[int, dict[int, Question]]:
        """Return the number of bags, and by their places the lookups that `fetch` can pool."""
        batch, questions = None, {}
        for k, (key, (table, ids, *arguments)) in enumerate(zip(self._keys, calls, strict=True)):
            bags, request = table._request(ids, *arguments)
            if batch not in (None, bags):
                raise ValueError(f"'{key}' has {bags} bags, but '{self._keys[0]}' has {batch}")
            batch = bags
            is_split = isinstance(table, ShardedTable) and not table._is_plain(ids)
            if is_split and table._gives_float32() and table._is_one_call(request):
                questions[k] = Question(table, request, bags, feature=key)
        return batch or 0, questions
