"""What `shard` mixes into the classes of tables and collections."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from opreg.errors import Error, warn
from opreg.torch._distributed.gradients import Gradients
from opreg.torch._distributed.lookups import Order, Question, fetch
from opreg.torch._distributed.ranks import Ranks
from opreg.torch._gradients import Request
from opreg.torch._tables import EmbeddingBag
from opreg.train.distributed.tables import Table as Layout


class Shard(NamedTuple):
    """What the weight of a sharded table has as `_shard`."""

    name: str
    layout: Layout
    ranks: Ranks

    @property
    def ids(self) -> range:
        """Those of this rank's rows."""
        return self.layout.share(self.ranks.rank, self.ranks.size)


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
    """Its `weight` has this rank's rows, and `num_embeddings` is still the whole table's."""

    # Asking

    def _is_plain(self, ids: Any) -> bool:
        if super()._is_plain(ids) or not (ids.is_nested or self._has_kernels(ids)):
            raise Error(
                f"{self.weight._shard.name} is sharded, so it stays on the CPU, takes a tensor of "
                "ids there, and cannot be traced or transformed"
            )
        return False

    def _prepare(self, ids: Any) -> Any:
        return self.weight  # The owners prepare their rows.

    def _padding(self) -> int:
        return -1 if self.padding_idx is None else self.padding_idx % self.num_embeddings

    def _routing(self) -> tuple[int, int, int, bool]:
        return *self.weight._shard.layout, self.embedding_dim, self.scale_grad_by_freq

    def _pooled(self, weight: Any, request: Request, bags: int) -> Any:
        return fetch([Question(self, request, bags)], [(bags, weight.shape[1])])[0]

    def _rows(self, weight: Any, ids: Any) -> Any:
        return fetch([Question(self, Request(ids), ids.numel())], [(*ids.shape, weight.shape[1])])[
            0
        ]

    # Serving

    @property
    def _id_words(self) -> int:
        return 1 if self.num_embeddings < 2**31 else 2

    def _own_padding(self) -> int:
        ids, padding = self.weight._shard.ids, self._padding()
        return ids.index(padding) if padding in ids else -1

    def _serve(self, orders: Sequence[Order]) -> list[Request]:
        """Return each rank's order as a lookup in this one's rows."""
        ids = [order.ids for order in orders]
        if self._id_words == 2:
            ids = torch.cat(ids).view(torch.int64).split([len(each) // 2 for each in ids])
        super()._prepare(None if self.max_norm is None else torch.cat(ids))
        padding, requests = self._own_padding(), []
        for rows, (_, starts, extras) in zip(ids, orders, strict=True):
            if starts.numel():
                weights = extras.view(torch.float32) if extras.numel() else None
                requests.append(Request(rows, starts, weights))
            else:
                requests.append(Request(rows, padding=padding))
        return requests

    def _for_gradient(self, requests: list[Request], orders: Sequence[Order]) -> list[Request]:
        if not self.scale_grad_by_freq:
            return requests
        distinct, which = torch.cat([each.ids for each in requests]).unique(return_inverse=True)
        repeats = torch.cat([order.extras for order in orders]).long()
        counts = repeats.new_zeros(len(distinct)).index_add_(0, which, repeats)
        shares = counts[which].float().reciprocal().split([len(each.ids) for each in requests])
        return [x._replace(weights=share) for x, share in zip(requests, shares, strict=True)]

    # State

    def _fill_padding_idx_with_zero(self) -> None:
        if (row := self._own_padding()) >= 0:
            self.weight.data[row] = 0

    def _share(self) -> list[int]:
        return [self.weight._shard.ids.start, self._sharding.ranks.size]

    def _save_to_state_dict(self, saved: Any, prefix: str, keep_vars: bool) -> None:
        warn("a sharded model's state_dict has only this rank's rows: save it with Checkpoints")
        super()._save_to_state_dict(saved, prefix, keep_vars)
        saved[prefix + "share"] = torch.tensor(self._share(), device="cpu")

    def _load_from_state_dict(self, saved: Any, prefix: str, metadata: Any, *args: Any) -> None:
        name, (start, step) = self.weight._shard.name, self._share()
        rows, share = saved.get(prefix + "weight"), saved.pop(prefix + "share", None)
        if metadata.get("assign_to_params_buffers"):
            raise Error(f"{name} is sharded, so it cannot be loaded with assign=True")
        if share is not None and share.tolist() != [start, step]:
            raise Error(f"the rows of {name} were saved by another rank, or another number of them")
        if share is None and rows is not None:
            if len(rows) != self.num_embeddings:
                raise Error(f"{name} has {self.num_embeddings} rows, but {len(rows)} were saved")
            saved[prefix + "weight"] = rows[start::step]
        super()._load_from_state_dict(saved, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sharded over {self._sharding.ranks.size} ranks"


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
            bags, request = EmbeddingBag._request(table, ids, *arguments)
            if batch not in (None, bags):
                raise ValueError(f"'{key}' has {bags} bags, but '{self._keys[0]}' has {batch}")
            batch = bags
            if isinstance(table, ShardedTable) and not table._is_plain(ids):
                is_wide = table.storage is not None or table.weight.dtype is torch.float32
                if is_wide and table._is_one_call(request):
                    questions[k] = Question(table, request, bags, feature=key)
        return batch or 0, questions
